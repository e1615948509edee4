"""metrics.jsonl: a line of JSON for each record."""

import contextlib
import json
import logging
import os
import time
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from mlrun.files import again_if_stale, is_file, to_json, write_atomically

log = logging.getLogger(__name__)

NAME = "metrics.jsonl"
POSITION = ("step", "epoch", "split", "time")  # the fields of a record that are no metrics
Record = Mapping[str, Any]


def read_records(folder: Path) -> Iterator[dict[str, Any]]:
    """Every whole record. A line torn by a kill is passed over."""
    if not is_file(folder / NAME):
        return
    with again_if_stale(lambda: (folder / NAME).open("rb")) as file:
        for line in file:
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                continue
            if isinstance(record, dict) and isinstance(record.get("step"), int) and "split" in record:
                yield record


def records_up_to(folder: Path, step: int, count: int) -> list[dict[str, Any]]:
    """The log as it was at the checkpoint of `step`, which had seen `count` records."""
    kept = [record for record in read_records(folder) if record["step"] <= step and record["split"] != "test"]
    if len(kept) < count:
        log.warning("%s has lost %d of its earlier records.", folder / NAME, count - len(kept))
    return kept[:count]


def encode(records: Iterable[Record]) -> bytes:
    return "".join(to_json(record) + "\n" for record in records).encode()


class MetricLog:
    def __init__(self, folder: Path, step: int, count: int) -> None:
        """Opens the log, without what came after the checkpoint of `step`."""
        kept = records_up_to(folder, step, count)
        self._path = folder / NAME
        # A new file, so that a process which once held the run cannot append to it.
        if self._path.exists():
            write_atomically(self._path, encode(kept))
        self._open()
        seconds = kept[-1].get("time") if kept else 0
        self._zero = time.monotonic() - (seconds if isinstance(seconds, float | int) and 0 < seconds < 1e12 else 0)

    def append(self, record: Record) -> Record:
        """Writes the record, and returns it with the seconds of training so far."""
        position = {key: record[key] for key in ("step", "epoch", "split")}
        timed = {**position, "time": round(time.monotonic() - self._zero, 3), **record}
        line = encode([timed])
        while line:  # a full disk first cuts a write short, and fails only the next
            line = line[self._file.write(line) :]
        self._synced = False
        return timed

    def sync(self) -> None:
        """Makes every record so far outlast a power cut. Another thread may append meanwhile."""
        if not self._synced:
            self._synced = True
            os.fsync(self._file.fileno())

    def restore(self) -> None:
        """Brings back a log that was deleted, or saved from an editor: its records have gone to a file with no name."""
        if self._path.exists() and os.path.samestat(self._path.stat(), os.fstat(self._file.fileno())):
            return
        self._file.seek(0)
        write_atomically(self._path, self._file.readall())
        self._file.close()
        self._open()

    def close(self) -> None:
        with self._file, contextlib.suppress(OSError):  # whatever a checkpoint counts is safe already
            if not self._synced:
                os.fsync(self._file.fileno())

    def _open(self) -> None:
        # Unbuffered, so that a record reaches the file in one write and nothing is left to fail on closing.
        self._file, self._synced = self._path.open("a+b", buffering=0), True
