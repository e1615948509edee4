"""Rollouts as a Source, which is how a stochastic program reaches every engine."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from mlrun.autograd.context import FLOAT, setting
from mlrun.data.keys import Key, reseed_globals
from mlrun.data.source import Draw, Microbatch
from mlrun.errors import RunError
from mlrun.graph import State
from mlrun.stochastic.episodes import Episode, Episodes
from mlrun.stochastic.runner import RolloutError
from mlrun.stochastic.surrogate import Row, Surrogate


@dataclass(frozen=True, kw_only=True)
class Rollouts:
    needs_state: ClassVar[bool] = True
    scored_splits: ClassVar[tuple[str, ...]] = ()

    episodes: Episodes
    surrogate: Surrogate
    seed: int
    dtype: str
    batch_size: int  # rollouts
    microbatch_size: int  # calls of each trained op
    steps_per_epoch: int

    def draw(self, step: int, state: State | None = None) -> Draw:
        assert state is not None
        self.surrogate.load(state)
        reseed_globals(self.seed, "rollouts", step)
        try:
            with setting(FLOAT, np.dtype(self.dtype)):
                batch = self.episodes.play((self.seed, "train", step), self.batch_size)
                rows = self.episodes.batch_rows(batch)
        except RolloutError as error:
            raise RunError(f"Step {step + 1}, {error}\nOnce that is mended, `mlrun resume` goes on.") from error
        return Draw(self.microbatches(rows, step), _means(batch))

    def microbatches(self, rows: Sequence[Sequence[Row]], step: int) -> list[Microbatch]:
        """At least a batch of rows, so that no device is idle. The cotangents hold the mean, so each weighs 1."""
        size = self.microbatch_size
        arrays = self.surrogate.arrays(rows, self.dtype, size, self.batch_size)
        return [
            Microbatch(
                {f"x/{name}": array[start : start + size] for name, array in arrays.items()}
                | {"weight": np.ones(size, self.dtype)},
                size,
                Key(self.seed, "train", step, start),
            )
            for start in range(0, len(next(iter(arrays.values()))), size)
        ]

    def scoring(self, split: str, max_batches: int | None = None) -> Iterator[Microbatch]:
        return iter(())

    def fingerprint(self) -> str:
        return f"rollouts, {self.steps_per_epoch} steps an epoch"

    def document(self) -> dict[str, Any]:
        return {"task": "rollouts", "ops": list(self.episodes.ops)}

    def __str__(self) -> str:
        return f"{self.batch_size:,} a step, with the baseline {self.episodes.baseline}"


def _means(batch: Sequence[Episode]) -> dict[str, float]:
    """Each value's mean over the episodes that give it."""
    columns: dict[str, list[float]] = {}
    for episode in batch:
        for name, value in episode.values.items():
            columns.setdefault(name, []).append(value)
    return {name: sum(column) / len(column) for name, column in columns.items()}
