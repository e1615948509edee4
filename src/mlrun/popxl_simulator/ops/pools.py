"""Max and average pooling. The stride defaults to 1, not to the kernel size."""

from __future__ import annotations

import functools
import itertools
from typing import Optional, Sequence

import numpy as np

from ..building import compute, require_floats
from ..errors import PopartError
from ..graph import OUTPUT, Vjp
from ..tensor import Tensor
from .windows import Windows

Sizes = Optional[Sequence[int]]


def _windows(
    t: Tensor,
    kernel_size: Sequence[int],
    stride: Sizes,
    padding: Sizes,
    out_pads: Sizes,
    dilations: Sequence[Sizes],
    auto_pad: str,
    ceil_mode: bool,
) -> Windows:
    require_floats("pool", t)
    if any(out_pads or ()) or any(gap != 1 for gaps in dilations for gap in gaps or ()):
        raise PopartError("A pool's dilations and out_pads change its shape in the SDK but never reach its kernel.")
    ones = [1] * (t.rank - 2)
    pads = list(padding or [0] * 2 * len(ones))
    return Windows(t.shape[2:], list(kernel_size), list(stride or ones), pads, ones, auto_pad, ceil_mode)


def max_pool(
    t: Tensor,
    kernel_size: Sequence[int],
    stride: Sizes = None,
    padding: Sizes = None,
    out_pads: Sizes = None,
    dilation: Sizes = None,
    in_dilations: Sizes = None,
    auto_pad: str = "not_set",
    ceil_mode: bool = False,
    storage_order: str = "row",
) -> Tensor:
    """Every element that ties for a window's maximum receives the window's whole gradient."""
    if storage_order == "column":
        raise PopartError("max_pool supports only the 'row' storage order.")
    windows = _windows(t, kernel_size, stride, padding, out_pads, (dilation, in_dilations), auto_pad, ceil_mode)

    def vjp(dy: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return windows.spread(t.shape[:2], (dy * (tap == y) for tap in windows.read(x, -np.inf)))

    return compute(
        "max_pool", lambda x: functools.reduce(np.maximum, windows.read(x, -np.inf)), [t], [Vjp(vjp, 0, OUTPUT)]
    )


def average_pool(
    t: Tensor,
    kernel_size: Sequence[int],
    stride: Sizes = None,
    padding: Sizes = None,
    out_pads: Sizes = None,
    dilation: Sizes = None,
    in_dilations: Sizes = None,
    auto_pad: str = "not_set",
    ceil_mode: bool = False,
) -> Tensor:
    """Padding is left out of the divisor."""
    windows = _windows(t, kernel_size, stride, padding, out_pads, (dilation, in_dilations), auto_pad, ceil_mode)
    divisor = sum(windows.read(np.ones((1, 1, *t.shape[2:]))))
    vjp = Vjp(lambda dy: windows.spread(t.shape[:2], itertools.repeat(dy / divisor)))
    return compute("average_pool", lambda x: sum(windows.read(x)) / divisor, [t], [vjp])
