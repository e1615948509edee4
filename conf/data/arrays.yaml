# An .npz file or a folder of .npy files, named by path: x_train, y_train and perhaps x_val, y_val, x_test, y_test.
name: arrays
