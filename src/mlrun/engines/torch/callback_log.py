"""What callbacks pass to `self.log`, on its way to the metric log."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mlrun.engines.torch.ranks import Ranks
from mlrun.training.terms import RESERVED


class Logged(NamedTuple):
    value: float
    rows: int
    reduction: str


def _reduced(parts: Sequence[Logged]) -> float:
    values, reduction = [part.value for part in parts], parts[0].reduction
    if reduction == "mean":
        return float(np.average(values, weights=[part.rows for part in parts]))
    return float(getattr(np, reduction)(values))


class CallbackLog:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._waiting: dict[tuple[str, str], float] = {}
        self._batches: list[tuple[int, str, Logged]] = []

    def add(self, split: str, name: str, logged: Logged, every_rank: bool) -> dict[str, float]:
        """Returns what this adds to `shown`."""
        value = self._waiting[split, name] = _reduced(self._ranks.gather(logged)) if every_rank else logged.value
        return dict.fromkeys(_names(split, name), value)

    def add_batch(self, index: int, name: str, logged: Logged) -> None:
        self._batches.append((index, name, logged))

    def pool_batches(self) -> None:
        """In the batches' order, so that the number of ranks changes no sum."""
        batches = [batch for each in self._ranks.gather(self._batches) for batch in each]
        parts: dict[str, list[Logged]] = {}
        for _, name, logged in sorted(batches, key=lambda batch: batch[0]):
            parts.setdefault(name, []).append(logged)
        self._waiting |= {("val", name): _reduced(each) for name, each in parts.items()}
        self._batches = []

    def shown(self) -> dict[str, float]:
        """The values not yet written, for `trainer.callback_metrics`."""
        return {name: value for key, value in self._waiting.items() for name in _names(*key)}

    def take(self) -> dict[str, dict[str, float]]:
        """A record's values for each split."""
        records: dict[str, dict[str, float]] = {}
        for (split, name), value in self._waiting.items():
            records.setdefault(split, {})[_column(split, name)] = value
        self._waiting = {}
        return records


def _names(split: str, name: str) -> tuple[str, str]:
    """The callback's name for a value, and mlrun's."""
    return name, f"{split}/{_column(split, name)}"


def _column(split: str, name: str) -> str:
    name = name.removeprefix(f"{split}/")
    return f"{name}_logged" if name in RESERVED else name
