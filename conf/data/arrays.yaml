# An .npz file, named by path, with x_train, y_train and perhaps x_val, y_val, x_test, y_test.
name: arrays
