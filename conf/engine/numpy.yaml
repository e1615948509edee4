# mlrun's own autograd.
name: numpy
