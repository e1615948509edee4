"""Every primitive, each with its NumPy forward and its derivative. Importing a family adds it to the table."""

from mlrun.autograd.primitives import convolution, elementwise, linear, movement, normalization, pooling, reduction
from mlrun.autograd.primitives.primitive import PRIMITIVES, Primitive

__all__ = [
    "PRIMITIVES",
    "Primitive",
    "convolution",
    "elementwise",
    "linear",
    "movement",
    "normalization",
    "pooling",
    "reduction",
]
