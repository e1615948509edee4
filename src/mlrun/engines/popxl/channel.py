"""Messages between the host and the worker: a JSON header, then raw arrays. Both ends import this."""

from __future__ import annotations

import json
import math
import socket
import struct
from typing import Any, Mapping

import numpy as np

from mlrun.graph import Arrays

_LENGTH = struct.Struct("<Q")


def send(channel: socket.socket, message: Mapping[str, Any], arrays: Arrays | None = None) -> None:
    arrays = arrays or {}
    listed = [[name, array.dtype.str, array.shape] for name, array in arrays.items()]
    header = json.dumps([message, listed]).encode()
    channel.sendall(_LENGTH.pack(len(header)) + header)
    for array in arrays.values():
        if array.size:
            channel.sendall(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def receive(channel: socket.socket) -> tuple[dict[str, Any], Arrays]:
    """Raises EOFError once the other end has gone."""
    (length,) = _LENGTH.unpack(_read(channel, _LENGTH.size))
    message, listed = json.loads(_read(channel, length))
    arrays = {}
    for name, dtype, shape in listed:
        raw = _read(channel, math.prod(shape) * np.dtype(dtype).itemsize)
        arrays[name] = np.frombuffer(raw, dtype).reshape(shape)
    return message, arrays


def _read(channel: socket.socket, size: int) -> bytearray:
    buffer = bytearray(size)
    unfilled = memoryview(buffer)
    while unfilled:
        count = channel.recv_into(unfilled)
        if not count:
            raise EOFError
        unfilled = unfilled[count:]
    return buffer
