"""Channels between the host and the device."""

from __future__ import annotations

from typing import Any, Iterable

from . import dtypes
from .context import get_main_graph
from .tensor import Shape, Tensor, TensorSpec


class Stream:
    _tensor: Tensor

    def __init__(self) -> None:
        raise NotImplementedError("A stream cannot be constructed. Use popxl.h2d_stream or popxl.d2h_stream.")

    @classmethod
    def _create(cls, shape: Iterable[int], dtype: dtypes.dtype, name: str) -> Any:
        stream = object.__new__(cls)
        stream._tensor = Tensor._create(get_main_graph(), name, shape, dtype)
        return stream

    @property
    def dtype(self) -> dtypes.dtype:
        return self._tensor.dtype

    @property
    def shape(self) -> Shape:
        return self._tensor.shape

    @property
    def spec(self) -> TensorSpec:
        return self._tensor.spec

    @property
    def tensor_id(self) -> str:
        return self._tensor.id

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.tensor_id} {self.dtype} {self.shape}]"


class HostToDeviceStream(Stream):
    """Read with ops.host_load."""


class DeviceToHostStream(Stream):
    """Written with ops.host_store."""


def h2d_stream(shape: Iterable[int], dtype: dtypes.dtype, name: str | None = None) -> HostToDeviceStream:
    return HostToDeviceStream._create(shape, dtype, name or "h2d_stream")


def d2h_stream(shape: Iterable[int], dtype: dtypes.dtype, name: str | None = None) -> DeviceToHostStream:
    return DeviceToHostStream._create(shape, dtype, name or "d2h_stream")
