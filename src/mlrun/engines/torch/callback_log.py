"""What callbacks pass to `self.log`, on its way to the metric log. It is named and reduced as Lightning does it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mlrun.engines.torch.ranks import Ranks
from mlrun.training.terms import RESERVED


class Logged(NamedTuple):
    value: float
    rows: int
    reduction: str


class Entry(NamedTuple):
    """The arguments of `self.log` that decide where a value goes."""

    name: str
    on_step: bool
    on_epoch: bool
    logger: bool
    per_batch: bool  # from a batch's hook, rather than an epoch's

    def named(self, level: str) -> str:
        return f"{self.name}_{level}" if self.on_step and self.on_epoch else self.name


def reduced(parts: Sequence[Logged]) -> Logged:
    values, rows, reduction = [part.value for part in parts], [part.rows for part in parts], parts[0].reduction
    value = np.average(values, weights=rows) if reduction == "mean" else getattr(np, reduction)(values)
    return Logged(float(value), sum(rows), reduction)


class CallbackLog:
    def __init__(self) -> None:
        self.shown: dict[str, float] = {}  # for `trainer.callback_metrics`
        self._records: list[tuple[str, dict[str, float]]] = []
        self._step: dict[str, float] = {}
        self._totals: dict[str, dict[Entry, Logged]] = {"train": {}, "val": {}}
        self._batches: list[tuple[int, Entry, Logged]] = []

    def add(self, split: str, entry: Entry, logged: Logged) -> None:
        if entry.on_step:
            self._show(split, entry, "step", logged.value)
            if entry.logger:
                self._step[_column(split, entry.named("step"))] = logged.value
        if entry.on_epoch:
            totals = self._totals[split]
            totals[entry] = reduced([totals[entry], logged]) if entry in totals else logged
            if not entry.per_batch:
                self._show(split, entry, "epoch", totals[entry].value)

    def add_batch(self, index: int, entry: Entry, logged: Logged) -> None:
        """From a validation batch, which only this rank has seen."""
        self._batches.append((index, entry, logged))

    def pool_batches(self, ranks: Ranks) -> None:
        """In the batches' order, so that the number of ranks changes no sum."""
        batches: dict[int, list[tuple[Entry, Logged]]] = {}
        for index, entry, logged in (batch for each in ranks.gather(self._batches) for batch in each):
            batches.setdefault(index, []).append((entry, logged))
        self._batches = []
        self._end_step("train")
        for index in sorted(batches):
            for entry, logged in batches[index]:
                self.add("val", entry, logged)
            self._end_step("val")
        self.show_epoch("val")

    def show_epoch(self, split: str) -> None:
        for entry, total in self._totals[split].items():
            self._show(split, entry, "epoch", total.value)

    def end_validation(self) -> None:
        self._write_epoch("val")
        self._totals["val"] = {}

    def take(self, with_epoch: bool, ends_epoch: bool) -> list[tuple[str, dict[str, float]]]:
        """A finished step's records, each with its split. A run that ends within an epoch may be made longer."""
        self._end_step("train")
        if with_epoch:
            self._write_epoch("train")
            totals = self._totals["train"].items()
            self._totals["train"] = {entry: total for entry, total in totals if entry.per_batch and not ends_epoch}
        records, self._records = self._records, []
        return [record for record in records if record[1]]

    def saved(self) -> dict[str, Any]:
        """A step's values wait here only in a checkpoint that is taken before its step's validation."""
        totals = [[list(entry), list(total)] for entry, total in self._totals["train"].items()]
        parts = {"totals": totals, "step": dict(self._step), "shown": dict(self.shown)}
        return {name: part for name, part in parts.items() if part}

    def restore(self, saved: dict[str, Any]) -> None:
        totals = {Entry(*entry): Logged(*total) for entry, total in saved.get("totals", ())}
        self._totals, self._records, self._batches = {"train": totals, "val": {}}, [], []
        self._step, self.shown = dict(saved.get("step", {})), dict(saved.get("shown", {}))

    def _end_step(self, split: str) -> None:
        self._records.append((split, self._step))
        self._step = {}

    def _write_epoch(self, split: str) -> None:
        totals = self._totals[split].items()
        values = {_column(split, entry.named("epoch")): total.value for entry, total in totals if entry.logger}
        self._records.append((split, values))

    def _show(self, split: str, entry: Entry, level: str, value: float) -> None:
        """Under the callback's names for it, and mlrun's."""
        name = entry.named(level)
        self.shown |= dict.fromkeys((entry.name, name, f"{split}/{_column(split, name)}"), value)


def _column(split: str, name: str) -> str:
    name = name.removeprefix(f"{split}/")
    return f"{name}_logged" if name in RESERVED else name
