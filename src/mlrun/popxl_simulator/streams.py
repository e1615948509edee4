"""Channels between the host and the device."""

from __future__ import annotations

from typing import Any, Iterable

from . import dtypes
from .context import get_main_graph
from .read_only import ReadOnly
from .tensor import Shape, Tensor, TensorSpec


class Stream(ReadOnly):
    tensor_id: str
    shape: Shape
    dtype: dtypes.dtype
    spec: TensorSpec

    def __init__(self) -> None:
        raise NotImplementedError("A stream cannot be constructed. Use popxl.h2d_stream or popxl.d2h_stream.")

    @classmethod
    def _create(cls, shape: Iterable[int], dtype: dtypes.dtype, name: str) -> Any:
        stream, t = object.__new__(cls), Tensor._create(get_main_graph(), name, shape, dtype)
        stream.tensor_id, stream.shape, stream.dtype, stream.spec = t.id, t.shape, t.dtype, t.spec
        return stream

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
