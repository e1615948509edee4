"""The Loop of a script: its metric log, and the best step in that. All of it follows from the records."""

import dataclasses
import itertools
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from mlrun.files import read_regular, write_atomically
from mlrun.runs.metric_log import NAME, POSITION, Record, encode, read_records
from mlrun.tasks.command.parsing import MOST_NAMES
from mlrun.tasks.metric_names import monitor_among
from mlrun.training.loop import Loop, LoopSettings, NullLogger, Progress

# A metric that a script reports in several ways is taken from the first of these alone.
SOURCES = ("log", "patterns", "csv", "tensorboard", "json", "text")
_DENSE_RECORDS = 10_000  # of a split; after these every second is kept, then every third, and so on


class ScriptLoop(Loop):
    def __init__(self, settings: LoopSettings, folder: Path, sources: dict[str, str] | None) -> None:
        """With the `sources` of an earlier attempt, this one continues its records. Otherwise it drops them."""
        super().__init__(settings, NullLogger())
        self.has_ended_well = False
        self.sources = dict(sources or {})  # by metric
        self.listeners: Sequence[Callable[[Record], None]] = ()
        earlier = read_records(folder) if sources is not None else ()
        self.records = [each for each in earlier if _is_whole(each)]
        self._path, self._offered = folder / NAME, Counter(record["split"] for record in self.records)
        self._zero = time.monotonic() - (self.records[-1]["time"] if self.records else 0)
        self._thinned: dict[str, dict[str, Any]] = {}  # each split's last record, if that was left out
        self._rewrite()
        self._reached = dict(self._steps)  # by metric, in the earlier attempts

    @property
    def finished(self) -> bool:
        return self.has_ended_well

    def report(self, source: str, step: int, epoch: int, values: dict[str, float], only_new: bool = False) -> None:
        """With `only_new`, steps that the log has are passed over. Otherwise a resumed script takes them again."""
        by_split: dict[str, dict[str, float]] = {}
        for name, value in values.items():
            if (not only_new or step > self._steps.get(name, -1)) and self._takes(source, name, step, value):
                split, _, rest = name.partition("/")
                by_split.setdefault(split, {})[rest] = value
                if only_new:
                    self._reached[name] = step
        for split in sorted(by_split, key=("train", "val", "test").index):
            seconds = round(time.monotonic() - self._zero, 3)
            self._add({"step": step, "epoch": epoch, "split": split, "time": seconds, **by_split[split]})

    def facts(self) -> dict[str, Any]:
        """What run.json repeats. Without a monitor, the newest values count as the best."""
        progress, monitor = self.progress, self.settings.monitor
        metrics, best = dict(progress.metrics), progress.best
        best = best if monitor or not metrics else {"step": progress.step, "metrics": metrics}
        return {
            "step": progress.step,
            "metrics": metrics,
            "best": best,
            "monitor": monitor,
            "sources": {**self.sources},
        }

    def repeats_a_step(self) -> bool:
        """Whether the monitored score has ever been reported for a step that was not past the one before."""
        monitor = self.settings.monitor or ""
        steps = [record["step"] for record in self.records if monitor in _values(record)]
        return any(later <= earlier for earlier, later in itertools.pairwise(steps))

    def close(self) -> bytes:
        """Leaves the log whole, and returns any lines that the script itself wrote to a file of that name."""
        self._file.close()
        found = read_regular(self._path) if self._path.is_file() else b""
        written = encode(self.records)
        if self._thinned or found != written:
            write_atomically(self._path, written + encode(self._thinned.values()))
        ours = set(written.splitlines(keepends=True))
        return b"".join(line for line in found.splitlines(keepends=True) if line not in ours)

    def _takes(self, source: str, name: str, step: int, value: float) -> bool:
        if name not in self.sources:
            monitor = monitor_among(self.settings.trainer.monitor, [*self.sources, name])
            if len(self.sources) >= MOST_NAMES and name != monitor:
                return False
            self.sources[name] = source
            if monitor != self.settings.monitor:
                self._replay()
        if SOURCES.index(source) > SOURCES.index(self.sources[name]):
            return False
        if source != self.sources[name]:
            self.sources[name] = source
            self._forget(name, 0)
        elif step <= self._reached.get(name, -1):
            self._forget(name, step)
        elif name == self.settings.monitor and step == self._steps.get(name):
            # A line such as "saved the model with val_loss 0.41" is no further validation.
            best = self.progress.best["metrics"][name] if self.progress.best else None
            return value not in (self.progress.metrics[name], best)
        return True

    def _add(self, record: dict[str, Any]) -> None:
        split, is_best = record["split"], self._count(record)
        self._offered[split] += 1
        if self._offered[split] % (1 + self._offered[split] // _DENSE_RECORDS) and not is_best:
            self._thinned[split] = record
            return
        self._thinned.pop(split, None)
        self.records.append(record)
        self._file.write(encode([record]))
        self._file.flush()
        for listener in self.listeners:
            listener(record)

    def _count(self, record: Record) -> bool:
        """Whether it has the best monitored value so far."""
        progress, monitor, step, values = self.progress, self.settings.monitor, record["step"], _values(record)
        progress.step = max(progress.step, step)
        progress.metrics |= values
        self._steps |= dict.fromkeys(values, int(step))
        if monitor not in values:
            # What follows the best value at its own step belongs with it.
            if progress.best and not progress.since_best and step == progress.best["step"]:
                progress.best = {"step": step, "metrics": progress.best["metrics"] | values}
            return False
        if not self._is_best(str(monitor)):
            progress.since_best += 1
            return False
        current = (name for name in progress.metrics if self._steps[name] == step or not name.startswith("test/"))
        progress.best = {"step": step, "metrics": {name: progress.metrics[name] for name in current}}
        progress.since_best = 0
        return True

    def _forget(self, name: str, first_step: int) -> None:
        split, _, rest = name.partition("/")
        self._reached.pop(name, None)
        for record in self.records:
            if record["split"] == split and record["step"] >= first_step:
                record.pop(rest, None)
        self.records = [record for record in self.records if len(record) > len(POSITION)]
        self._file.close()
        self._rewrite()

    def _rewrite(self) -> None:
        if self.records or self._path.exists():
            write_atomically(self._path, encode(self.records))
        self._file = self._path.open("ab")
        self._replay()

    def _replay(self) -> None:
        names = {*self.sources, *(name for record in self.records for name in _values(record))}
        self.settings = dataclasses.replace(self.settings, monitor=monitor_among(self.settings.trainer.monitor, names))
        self.progress, self._steps = Progress(), dict[str, int]()  # the last step of each metric
        for record in self.records:
            self._count(record)


def _values(record: Record) -> dict[str, float]:
    measured = ((name, value) for name, value in record.items() if name not in POSITION)
    return {f"{record['split']}/{name}": math.nan if value is None else value for name, value in measured}


def _is_whole(record: Record) -> bool:
    numbers = (value for name, value in record.items() if name != "split" and (value is not None or name in POSITION))
    return record.keys() >= {*POSITION} and all(isinstance(value, int | float) for value in numbers)
