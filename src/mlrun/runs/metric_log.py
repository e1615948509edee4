"""metrics.jsonl: a line of JSON for each record."""

import json
import logging
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from mlrun.files import to_json, write_atomically

log = logging.getLogger(__name__)

NAME = "metrics.jsonl"
Record = Mapping[str, Any]


def read_records(folder: Path) -> Iterator[dict[str, Any]]:
    """Every whole record. A line torn by a kill is passed over."""
    if not (folder / NAME).exists():
        return
    with (folder / NAME).open("rb") as file:
        for line in file:
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                continue
            if isinstance(record, dict) and isinstance(record.get("step"), int):
                yield record


class MetricLog:
    def __init__(self, folder: Path, step: int, count: int) -> None:
        """Opens the log as it was at the checkpoint of `step`, which had seen `count` records."""
        kept = [record for record in read_records(folder) if record["step"] <= step and record.get("split") != "test"]
        if len(kept) < count:
            log.warning("%s has lost %d of its earlier records.", folder / NAME, count - len(kept))
        write_atomically(folder / NAME, b"".join(map(_line, kept[:count])))
        # Unbuffered, so that a record reaches the file in one write and nothing is left to fail on closing.
        self._file = (folder / NAME).open("ab", buffering=0)
        self._zero = time.monotonic() - ((kept[-1].get("time") or 0) if kept else 0)

    def append(self, record: Record) -> Record:
        """Writes the record, and returns it with the seconds of training so far."""
        position = {key: record[key] for key in ("step", "epoch", "split")}
        timed = {**position, "time": round(time.monotonic() - self._zero, 3), **record}
        line = _line(timed)
        while line:  # a full disk first cuts a write short, and fails only the next
            line = line[self._file.write(line) :]
        return timed

    def sync(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def _line(record: Record) -> bytes:
    return (to_json(record) + "\n").encode()
