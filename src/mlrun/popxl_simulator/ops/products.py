"""Matrix products and convolutions. Partial sums are kept in float32."""

from __future__ import annotations

from typing import Sequence

import numpy as np

from .. import dtypes
from ..building import compute, require_floats
from ..errors import PopartError
from ..graph import Vjp
from ..tensor import Tensor
from .windows import Windows


def _product(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.matmul(a, b, dtype=np.float32)


def matmul(
    lhs: Tensor,
    rhs: Tensor,
    available_memory_proportion: float | None = None,
    output_type: dtypes.dtype | None = None,
    partials_type: dtypes.dtype | None = None,
) -> Tensor:
    require_floats("matmul", lhs, rhs)
    if partials_type not in (None, dtypes.float16, dtypes.float32):
        raise ValueError(f"partials_type must be float16 or float32, not {partials_type}.")

    def as_matrices(dy: np.ndarray) -> np.ndarray:
        dy = dy[..., None] if rhs.rank == 1 else dy
        return dy[..., None, :] if lhs.rank == 1 else dy

    def of_lhs(dy: np.ndarray, b: np.ndarray) -> np.ndarray:
        return _product(as_matrices(dy), b[None] if rhs.rank == 1 else b.swapaxes(-1, -2))

    def of_rhs(dy: np.ndarray, a: np.ndarray) -> np.ndarray:
        if rhs.rank == 2:  # one product over all the rows, instead of one per batch entry and a sum
            return _product(a.reshape(-1, rhs.shape[0]).T, dy.reshape(-1, rhs.shape[1]))
        db = _product(a[:, None] if lhs.rank == 1 else a.swapaxes(-1, -2), as_matrices(dy))
        return db[..., 0] if rhs.rank == 1 else db

    return compute("matmul", _product, [lhs, rhs], [Vjp(of_lhs, 1), Vjp(of_rhs, 0)], dtype=output_type)


def conv(
    t: Tensor,
    weight: Tensor,
    stride: Sequence[int] = (1, 1),
    padding: Sequence[int] = (0, 0, 0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
    pad_type: str = "not_set",
    available_memory_proportions: list[float] | None = None,
    partials_types: list[str] | None = None,
    enable_conv_dithering: list[int] | None = None,
) -> Tensor:
    require_floats("conv", t, weight)
    windows = Windows(t.shape[2:], weight.shape[2:], list(stride), list(padding), list(dilation), pad_type)
    (batch, channels), filters = t.shape[:2], weight.shape[0]
    if groups < 1 or weight.shape[1] * groups != channels or filters % groups:
        raise PopartError(f"conv: {weight} is not (out, in / groups, *kernel) for {t} in {groups} groups.")
    if any(not 0 < proportion <= 1 for proportion in available_memory_proportions or ()):
        raise PopartError("conv: an available memory proportion must be in (0, 1].")
    if not {kind.lower() for kind in partials_types or ()} <= {"half", "float"}:
        raise PopartError(f"conv: a partials type must be 'half' or 'float', not {partials_types}.")
    per_filter = weight.nelms // filters

    def patches(x: np.ndarray) -> np.ndarray:
        return np.stack(windows.read(x), 2).reshape(batch, groups, per_filter, -1)

    def by_group(dy: np.ndarray) -> np.ndarray:
        return dy.reshape(batch, groups, filters // groups, -1)

    def convolve(x: np.ndarray, w: np.ndarray) -> np.ndarray:
        return _product(w.reshape(groups, -1, per_filter), patches(x)).reshape(batch, filters, *windows.counts)

    def of_input(dy: np.ndarray, w: np.ndarray) -> np.ndarray:
        parts = _product(w.reshape(groups, -1, per_filter).swapaxes(1, 2), by_group(dy))
        return windows.spread((batch, channels), np.moveaxis(parts.reshape(batch, channels, -1, *windows.counts), 2, 0))

    def of_weight(dy: np.ndarray, x: np.ndarray) -> np.ndarray:
        return _product(by_group(dy), patches(x).swapaxes(2, 3)).sum(0).reshape(weight.shape)

    return compute("conv", convolve, [t, weight], [Vjp(of_input, 1), Vjp(of_weight, 0)])
