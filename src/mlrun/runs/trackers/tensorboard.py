"""TensorBoard's event files. Scalars need so little of the format that writing it here spares a dependency."""

import contextlib
import struct
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlrun.runs.metric_log import Record
from mlrun.runs.trackers.tracker import Send, Tracker, measurements


@dataclass(frozen=True, kw_only=True)
class TensorBoard(Tracker):
    name = "tensorboard"

    @contextlib.contextmanager
    def open(self, folder: Path, config: Mapping[str, Any], history: Sequence[Record]) -> Iterator[Send]:
        home = folder / "tensorboard"
        home.mkdir(exist_ok=True)
        # Written afresh, since the old file may hold steps that a resume takes again.
        for path in home.glob("events.out.tfevents.*.mlrun"):
            path.unlink()
        with (home / f"events.out.tfevents.{time.time():.6f}.mlrun").open("wb") as file:
            file.write(_framed(_wall_time(time.time()) + _field(3, b"brain.Event:2")))
            started = time.time() - (history[-1].get("time", 0) if history else 0)

            def send(record: Record) -> None:
                file.write(_framed(_event(record, started + record.get("time", 0))))
                file.flush()

            for record in history:
                send(record)
            yield send


def _event(record: Record, wall_time: float) -> bytes:
    """An Event message: wall_time is field 1, step 2 and summary 5. Each value has tag 1 and simple_value 2."""
    values = b"".join(
        _field(1, _field(1, f"{record['split']}/{name}".encode()) + b"\x15" + _float32(value))
        for name, value in measurements(record).items()
    )
    return _wall_time(wall_time) + b"\x10" + _varint(record["step"]) + _field(5, values)


def _wall_time(seconds: float) -> bytes:
    return b"\x09" + struct.pack("<d", seconds)


def _float32(value: float) -> bytes:
    return struct.pack("<f", value * float("inf") if abs(value) > 3.4e38 else value)


def _field(number: int, content: bytes) -> bytes:
    return bytes([number << 3 | 2]) + _varint(len(content)) + content


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _framed(content: bytes) -> bytes:
    length = struct.pack("<Q", len(content))
    return length + _masked_crc32c(length) + content + _masked_crc32c(content)


def _crc_of_byte(crc: int) -> int:
    for _ in range(8):
        crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc


_CRC_TABLE = [_crc_of_byte(byte) for byte in range(256)]


def _masked_crc32c(content: bytes) -> bytes:
    crc = 0xFFFFFFFF
    for byte in content:
        crc = _CRC_TABLE[(crc ^ byte) & 255] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
