# Adam's step, rescaled to the norm of each tensor.
name: lamb
