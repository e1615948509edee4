"""Giving each report a step, whichever way the script counts: by steps, by epochs, by steps within an epoch, or not."""

from collections.abc import Sequence

from mlrun.runs.metric_log import Record
from mlrun.tasks.command.parsing import Report


class Clock:
    def __init__(self, earlier: Sequence[Record] = ()) -> None:
        """`earlier` are the records of the attempts that this one continues."""
        self.step: int = earlier[-1]["step"] if earlier else 0
        self.epoch: int = earlier[-1]["epoch"] if earlier else 0
        self._last_steps = {record["epoch"]: record["step"] for record in earlier}  # by epoch
        self._counts_steps = any(record["epoch"] != record["step"] for record in earlier if record["epoch"])
        self._has_position = self._has_epoch = False
        self._offset, self._first = 0, (-1, -1)  # what is added to this epoch's steps; that epoch and its first step
        self._names: set[str] | None = None  # those at this step, for a script that gives no position

    def advance(self, report: Report) -> None:
        if report.epoch is not None:
            self.epoch, self._has_epoch = report.epoch, True
        if report.step is not None:
            if self._has_epoch and self._first[0] != self.epoch:
                before = max((step for epoch, step in self._last_steps.items() if epoch < self.epoch), default=0)
                counts_anew = self._counts_steps and (report.step < before or report.step == self._first[1])
                self._offset, self._first = before if counts_anew else 0, (self.epoch, report.step)
            self.step = self._last_steps[self.epoch] = report.step + self._offset
            self._counts_steps = self._has_position = True
        elif report.epoch is not None:
            self.step = self._last_steps.get(self.epoch, self.step) if self._counts_steps else self.epoch
            self._has_position = True
        elif not self._has_position:
            if self._names is None or self._names & report.values.keys():
                self.step, self._names = self.step + 1, set()
            self._names |= report.values.keys()
