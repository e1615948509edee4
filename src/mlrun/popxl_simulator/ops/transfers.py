"""Loads and stores between the device and the host's streams or remote buffers."""

from __future__ import annotations

from ..building import add_alias, add_output, record, require_in_graph, require_integers
from ..device import Device
from ..dtypes import uint32
from ..errors import PopartError
from ..graph import Access, Op
from ..plan import Value
from ..remote import RemoteBuffer
from ..sources import constant
from ..streams import DeviceToHostStream, HostToDeviceStream
from ..tensor import Constant, Tensor


def host_load(h2d_stream: HostToDeviceStream, name: str | None = None) -> Tensor:
    if not isinstance(h2d_stream, HostToDeviceStream):
        raise TypeError(f"host_load reads a HostToDeviceStream, not {h2d_stream}.")

    def run(device: Device) -> list[Value]:
        row = device.next_row(h2d_stream)
        return [[row[replica, ...] for replica in range(device.replicas)]]

    # A load advances its stream, so it counts as a write.
    op = record(Op("host_load", [], run=run, access=Access(h2d_stream, writes=True)))
    return add_output(op, h2d_stream.shape, h2d_stream.dtype, f"{name or h2d_stream.tensor_id}_hostload")


def host_store(d2h_stream: DeviceToHostStream, t: Tensor) -> None:
    require_in_graph("host_store", t)
    if not isinstance(d2h_stream, DeviceToHostStream):
        raise TypeError(f"host_store writes to a DeviceToHostStream, not {d2h_stream}.")
    if t.dtype is not d2h_stream.dtype or t.shape != d2h_stream.shape:
        raise ValueError(f"{t} does not match the shape and dtype of {d2h_stream}.")

    def run(device: Device, value: Value) -> list[Value]:
        device.next_row(d2h_stream)[...] = value
        return []

    record(Op("host_store", [t], run=run, access=Access(d2h_stream, writes=True)), crosses_ipus=True)


def _address(name: str, buffer: RemoteBuffer, offset: int | Tensor, writes: bool) -> tuple[Tensor, Access]:
    offset = constant(offset, uint32, "offset") if isinstance(offset, int) else offset
    require_integers(name, offset)
    if offset.nelms != 1:
        raise PopartError(f"{name} needs a scalar offset, not {offset}.")
    return offset, Access(buffer, writes, offset._data.item() if isinstance(offset, Constant) else None)


def _load(name: str, buffer: RemoteBuffer, offset: int | Tensor, *into: Tensor) -> Op:
    offset, access = _address(name, buffer, offset, writes=False)

    def run(device: Device, offsets: Value, *_: Value) -> list[Value]:
        return [[device.load(buffer, replica, entry.item()) for replica, entry in enumerate(offsets)]]

    return record(Op(name, [offset, *into], run=run, access=access, modifies=[1] if into else []))


def remote_load(remote_buffer: RemoteBuffer, offset: int | Tensor, name: str | None = None) -> Tensor:
    op = _load("remote_load", remote_buffer, offset)
    loaded = add_output(op, remote_buffer.tensor_shape, remote_buffer.tensor_dtype, name)
    loaded._meta_shape = loaded._shard_of = remote_buffer.meta_shape
    return loaded


def remote_load_(remote_buffer: RemoteBuffer, offset: int | Tensor, t: Tensor) -> Tensor:
    require_in_graph("remote_load_", t)
    remote_buffer.validate_tensor_matches_buffer(t)
    t._meta_shape = t._shard_of = remote_buffer.meta_shape
    return add_alias(_load("remote_load_", remote_buffer, offset, t), t)


def remote_store(remote_buffer: RemoteBuffer, offset: int | Tensor, t: Tensor) -> None:
    require_in_graph("remote_store", t)
    remote_buffer.validate_tensor_matches_buffer(t)
    if remote_buffer.meta_shape not in ((), t._shard_of) and t.nelms > 1 and not t._uniform:
        raise PopartError(f"{remote_buffer} holds shards with meta shape {remote_buffer.meta_shape}; {t} is not one.")
    offset, access = _address("remote_store", remote_buffer, offset, writes=True)

    def run(device: Device, offsets: Value, value: Value) -> list[Value]:
        for replica, (entry, array) in enumerate(zip(offsets, value)):
            device.store(remote_buffer, replica, entry.item(), array)
        return []

    record(Op("remote_store", [offset, t], run=run, access=access))
