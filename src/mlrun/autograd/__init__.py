"""Automatic differentiation over NumPy arrays. The names in `__all__` are public; the submodules are not."""

from mlrun.autograd.context import no_grad
from mlrun.autograd.function import Function
from mlrun.autograd.tensor import Tensor, concat, maximum, minimum, stack, where

__all__ = ["Function", "Tensor", "concat", "maximum", "minimum", "no_grad", "stack", "where"]
