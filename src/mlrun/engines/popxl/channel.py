"""Messages between the host and the worker: a line of JSON, then raw arrays. Both ends import this."""

from __future__ import annotations

import json
import socket
from typing import Any, Mapping

import numpy as np

from mlrun.graph import Arrays


def send(channel: socket.socket, message: Mapping[str, Any], arrays: Arrays | None = None) -> None:
    arrays = arrays or {}
    listed = [[name, array.dtype.str, array.shape] for name, array in arrays.items()]
    channel.sendall(json.dumps([message, listed]).encode() + b"\n")
    for array in arrays.values():
        channel.sendall(_as_bytes(np.ascontiguousarray(array)))


def receive(channel: socket.socket) -> tuple[dict[str, Any], Arrays]:
    """Raises EOFError once the other end has gone. The ends take turns, so no later message is read ahead."""
    with channel.makefile("rb") as stream:
        header = stream.readline()
        if not header.endswith(b"\n"):
            raise EOFError
        message, listed = json.loads(header)
        arrays = {name: np.empty(shape, dtype) for name, dtype, shape in listed}
        if any(stream.readinto(_as_bytes(array)) < array.nbytes for array in arrays.values()):
            raise EOFError
    return message, arrays


def _as_bytes(array: np.ndarray) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
