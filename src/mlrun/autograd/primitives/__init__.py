"""Every primitive, each with its NumPy forward and its derivative. Importing a family adds it to the table."""

# ruff: noqa: F401
from mlrun.autograd.primitives import convolution, elementwise, linear, movement, normalization, pooling, reduction
from mlrun.autograd.primitives.primitive import PRIMITIVES, Primitive
