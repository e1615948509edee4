# As torch's Adagrad.
name: adagrad
