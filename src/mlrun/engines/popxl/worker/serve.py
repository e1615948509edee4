"""Answers the host's requests, one at a time, until it hangs up."""

from __future__ import annotations

import contextlib
import dataclasses
import socket
import traceback
from typing import Any

from mlrun.engines.popxl.channel import receive, send
from mlrun.engines.popxl.rounds import Layout, Task
from mlrun.graph import Arrays
from mlrun.graph.wire import decode_program


def serve(channel: socket.socket, device_name: str, counters: object) -> None:
    with contextlib.suppress(EOFError, ConnectionError), contextlib.ExitStack() as attached:
        try:
            # Under the wrong Python, popxl raises RuntimeError rather than ImportError.
            from mlrun.engines.popxl.worker.device import Device
        except Exception as error:
            send(channel, _failure(error))
            return
        send(channel, {})
        footprints: list[dict[str, int]] = []  # of each program, as the simulator counts them
        while True:
            request, arrays = receive(channel)
            reply: dict[str, Any] = {}
            results: Arrays = {}
            try:
                if request["do"] == "open":
                    program = dataclasses.replace(decode_program(request["program"]), carried=tuple(request["carried"]))
                    device = Device(device_name, Layout(*request["layout"]), program, arrays, request["scored"])
                    attached.callback(device.detach)
                elif request["do"] == "compile":
                    device.compile(_task(*request["task"]))
                    if counters:
                        footprints.append({name: size for name, size in vars(counters).items() if "bytes" in name})
                elif request["do"] == "run":
                    results = device.run(_task(*request["task"]), arrays)
                elif request["do"] == "read":
                    results = device.read()
                elif request["do"] == "write":
                    device.write(arrays)
                elif request["do"] == "count" and counters:
                    largest = max(footprints, key=lambda each: each["on_chip_bytes_per_replica"], default={})
                    reply = {**vars(counters), **largest}
            except Exception as error:
                reply = _failure(error)
            send(channel, reply, results)


def _task(mode: str, sizes: list[int], rounds: int, accumulates: bool) -> Task:
    return Task(mode, tuple(sizes), rounds, accumulates)


def _failure(error: Exception) -> dict[str, Any]:
    return {"error": f"{type(error).__name__}: {error}", "traceback": traceback.format_exc()}
