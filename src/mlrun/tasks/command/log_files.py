"""Following the files that a script logs to: that of `mlrun.log`, Lightning's CSV, and TensorBoard's events."""

import contextlib
import csv
import io
import json
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from mlrun.files import open_regular
from mlrun.tasks.command.parsing import Report, report_of
from mlrun.tasks.metric_names import SPLIT_WORDS

_FLOATS = {1: "<f", 2: "<d"}  # by TensorBoard's number for the type


class _Followed:
    source: str

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0
        self._seen: tuple[int, int] | None = None

    def new_reports(self) -> list[Report]:
        with contextlib.suppress(OSError):  # the script may remove its own logs
            stat = self._path.stat()
            if self._seen != (seen := (stat.st_size, stat.st_mtime_ns)):
                self._seen = seen
                with open_regular(self._path) as file:
                    return list(self._read(file))
        return []

    def skip_earlier(self) -> None:
        """Passes over what an attempt before this one wrote."""
        self.new_reports()

    def _read(self, file: Any) -> Iterator[Report]:
        raise NotImplementedError


class LoggedCalls(_Followed):
    source = "log"

    def _read(self, file: Any) -> Iterator[Report]:
        file.seek(self._offset)
        for line in file:
            if not line.endswith(b"\n"):
                return
            self._offset += len(line)
            with contextlib.suppress(ValueError, AttributeError, RecursionError):
                yield report_of(json.loads(line))


class _Table(_Followed):
    """Lightning writes the file again whenever it gains a column, so it is the rows that are counted."""

    source = "csv"

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._first: dict[str, str] = {}

    def skip_earlier(self) -> None:
        super().skip_earlier()
        self._offset = 0  # a new attempt replaces the file, perhaps with the same rows

    def _read(self, file: Any) -> Iterator[Report]:
        text = file.read().decode("utf-8-sig", errors="replace").rpartition("\n")[0]
        with contextlib.suppress(csv.Error):
            for count, row in enumerate(csv.DictReader(io.StringIO(text)), 1):
                if count == 1 or count > self._offset:
                    cells = {name: cell for name, cell in row.items() if name and cell}
                    if count == 1 and cells != self._first:  # another file has taken its place
                        self._first, self._offset = cells, 0
                    if count > self._offset:
                        self._offset = count
                        yield report_of({name: _cell(cell) for name, cell in cells.items()})


class _Events(_Followed):
    source = "tensorboard"

    def _read(self, file: Any) -> Iterator[Report]:
        # Keras, and torch's add_scalars, keep each split in a folder of its own.
        split = SPLIT_WORDS.get(self._path.parent.name.lower().rpartition("_")[2])
        step, values = 0, dict[str, float]()
        for event in self._events(file):
            for each in event.summary.value:
                if (number := _scalar(each)) is None or each.tag == "hp_metric":
                    continue
                if values and (event.step != step or each.tag in values):
                    yield report_of({**values, "step": step}, split)
                    values = {}
                step, values[each.tag] = event.step, number
        if values:
            yield report_of({**values, "step": step}, split)

    def _events(self, file: Any) -> Iterator[Any]:
        """Framed here, since TensorBoard's reader checks every byte in Python, and fails on a half-written record."""
        from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
        from tensorboard.compat.proto.event_pb2 import Event

        size = os.fstat(file.fileno()).st_size
        file.seek(self._offset)
        while len(header := file.read(12)) == 12:
            (length,) = struct.unpack_from("<Q", header)
            if self._offset + length + 16 > size:
                return
            self._offset += length + 16
            with contextlib.suppress(DecodeError):
                yield Event.FromString(file.read(length + 4)[:length])


class LogFiles:
    """Those under a run's folder, whenever they appear."""

    def __init__(self, folder: Path, calls: Path) -> None:
        self._folder = folder
        self._files: dict[Path, _Followed] = {calls: LoggedCalls(calls)}

    def new_reports(self) -> Iterator[tuple[str, Path, Report]]:
        """Each with its source and its file."""
        for path, file in self._found().items():
            yield from ((file.source, path, report) for report in file.new_reports())

    def skip_earlier(self) -> None:
        for file in self._found().values():
            file.skip_earlier()

    def _found(self) -> dict[Path, _Followed]:
        for parent, children, names in os.walk(self._folder):
            children[:] = sorted(name for name in children if not name.startswith(".") and name != "code")
            for name in sorted(names):
                is_events = ".tfevents." in name and not name.endswith(".mlrun")  # that one is the tracker's
                if (is_events or name == "metrics.csv") and (path := Path(parent, name)) not in self._files:
                    self._files[path] = _Events(path) if is_events else _Table(path)
        return self._files


def _cell(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _scalar(value: Any) -> float | None:
    if value.HasField("simple_value"):
        return float(value.simple_value)
    tensor = value.tensor  # as TensorFlow 2 writes one
    if not value.HasField("tensor") or tensor.tensor_shape.dim or tensor.dtype not in _FLOATS:
        return None
    if len(tensor.tensor_content) == struct.calcsize(_FLOATS[tensor.dtype]):
        return float(struct.unpack(_FLOATS[tensor.dtype], tensor.tensor_content)[0])
    return next(iter([*tensor.float_val, *tensor.double_val]), None)
