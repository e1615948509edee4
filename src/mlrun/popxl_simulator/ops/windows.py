"""The geometry of a window sliding over the spatial axes of an (N, C, ...) array."""

from __future__ import annotations

import itertools
from typing import Any, Iterable, Sequence

import numpy as np

from ..errors import PopartError
from ..tensor import Shape

PAD_TYPES = ("not_set", "same_upper", "same_lower", "valid")


class Windows:
    """`padding` lists all the starts, then all the ends. Each of `taps` picks one kernel position in every window."""

    def __init__(
        self,
        size: Shape,
        kernel: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        pad_type: str,
        ceil_mode: bool = False,
    ) -> None:
        rank = len(size)
        if pad_type not in PAD_TYPES:
            raise ValueError(f"The padding type must be one of {PAD_TYPES}, not {pad_type!r}.")
        if not rank or (len(kernel), len(stride), len(dilation), len(padding)) != (rank, rank, rank, 2 * rank):
            raise PopartError(
                f"{rank} spatial axes need {rank} kernel sizes, strides and dilations, and twice the pads."
            )
        if min(*kernel, *stride, *dilation) < 1 or min(padding) < 0:
            raise PopartError("Kernel sizes, strides and dilations must be positive, and padding not negative.")
        if pad_type != "not_set" and (any(padding) or max(dilation) > 1):
            raise PopartError(f"The SDK miscounts {pad_type!r} together with explicit padding or dilation.")
        counts, padded, interior, taps = [], [], [], []
        for axis, (length, step, gap) in enumerate(zip(size, stride, dilation)):
            span, before, after = gap * (kernel[axis] - 1) + 1, padding[axis], padding[rank + axis]
            if pad_type.startswith("same"):
                total = max((-(-length // step) - 1) * step + span - length, 0)
                before = total // 2 if pad_type == "same_upper" else total - total // 2
                after = total - before
            slack = before + length + after - span
            if slack < 0:
                raise PopartError(f"The kernel {tuple(kernel)} does not fit in the padded input {size}.")
            count = (-(-slack // step) if ceil_mode and pad_type == "not_set" else slack // step) + 1
            reach = (count - 1) * step + 1
            counts.append(count)
            padded.append(max(before + length, reach + span - 1))
            interior.append(slice(before, before + length))
            taps.append([slice(start, start + reach, step) for start in range(0, span, gap)])
        self.counts = tuple(counts)
        self.taps: list[Any] = [(Ellipsis, *tap) for tap in itertools.product(*taps)]
        self._padded = tuple(padded)
        self._interior: Any = (Ellipsis, *interior)

    def read(self, x: np.ndarray, fill: float = 0) -> list[np.ndarray]:
        """One (N, C, *counts) array per tap."""
        padded = np.full(x.shape[:2] + self._padded, fill, np.float32)
        padded[self._interior] = x
        return [padded[tap] for tap in self.taps]

    def spread(self, batch_and_channels: Shape, parts: Iterable[np.ndarray]) -> np.ndarray:
        """The transpose of `read`."""
        padded = np.zeros(batch_and_channels + self._padded, np.float32)
        for tap, part in zip(self.taps, parts):
            padded[tap] += part
        return padded[self._interior]
