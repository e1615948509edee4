"""Comparisons, boolean algebra and selection."""

from __future__ import annotations

import numpy as np

from ..building import Kernel, elementwise, refuse_shards, require_floats, require_in_graph, require_same_dtype
from ..dtypes import boolean
from ..graph import Vjp
from ..tensor import Tensor
from .arithmetic import cast


def _as_boolean(t: Tensor) -> Tensor:
    require_in_graph("a logical op", t)
    return t if t.dtype is boolean else cast(t, boolean)


def _predicate(name: str, kernel: Kernel, *inputs: Tensor, refuses_gradient: bool = True) -> Tensor:
    require_same_dtype(name, *inputs)
    refuse_shards(name, *inputs)
    return elementwise(name, kernel, inputs, dtype=boolean, refuses_gradient=refuses_gradient)


def equal(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _predicate("equal", np.equal, lhs, rhs)


def greater(input: Tensor, other: Tensor) -> Tensor:
    return _predicate("greater", np.greater, input, other)


def logical_and(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _predicate("logical_and", np.logical_and, _as_boolean(lhs), _as_boolean(rhs))


def logical_or(lhs: Tensor, rhs: Tensor) -> Tensor:
    return _predicate("logical_or", np.logical_or, _as_boolean(lhs), _as_boolean(rhs))


def logical_not(t: Tensor) -> Tensor:
    return _predicate("logical_not", np.logical_not, _as_boolean(t))


def isnan(t: Tensor) -> Tensor:
    require_floats("isnan", t)
    return _predicate("isnan", np.isnan, t, refuses_gradient=False)


def isinf(t: Tensor) -> Tensor:
    require_floats("isinf", t)
    return _predicate("isinf", np.isinf, t, refuses_gradient=False)


def isfinite(t: Tensor) -> Tensor:
    require_floats("isfinite", t)
    return _predicate("isfinite", np.isfinite, t)


def where(condition: Tensor, lhs: Tensor, rhs: Tensor) -> Tensor:
    """The gradient is multiplied by the mask, so an infinite one becomes NaN on the side that was not taken."""
    require_same_dtype("where", lhs, rhs)
    refuse_shards("where", condition, lhs, rhs)
    vjps = [None, Vjp(lambda dy, chosen: dy * chosen, 0), Vjp(lambda dy, chosen: dy * ~chosen, 0)]
    return elementwise("where", np.where, [_as_boolean(condition), lhs, rhs], vjps, dtype=lhs.dtype)
