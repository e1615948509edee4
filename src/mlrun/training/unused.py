"""A parameter that a step does not reach is left alone, as torch's optimizers leave one that has no gradient."""

from collections.abc import Mapping, Sequence

import numpy as np

from mlrun.graph import State
from mlrun.training.engine import Step

MISSED = "optimizer/missed/"


class MissedUpdates:
    """How many updates each parameter has missed, since its bias corrections go by those that it has had."""

    def __init__(self, trainable: Sequence[str], state: State) -> None:
        self._names = [MISSED + name.removeprefix("model/") for name in trainable]
        self.counts = [int(state.get(name, 0)) for name in self._names]

    def any(self, used: Sequence[bool]) -> bool:
        return not all(used) or any(self.counts)

    def hyperparameters(self, step: Step, used: Sequence[bool]) -> list[Mapping[str, float] | None]:
        """Those of each parameter that is used. Parameters that have missed equally many share one mapping."""
        by_count = {0: step.hyper}
        for count in set(self.counts) - {0}:
            by_count[count] = {**step.hyper, **{f"hyper/{name}": each for name, each in _scalars(step, count).items()}}
        return [by_count[count] if was else None for count, was in zip(self.counts, used, strict=True)]

    def inputs(self, step: Step, used: Sequence[bool], dtype: str) -> dict[str, np.ndarray]:
        """What an uneven update Graph takes besides the usual."""
        by_count = {count: _scalars(step, count) for count in set(self.counts)}
        rows = [by_count[count] for count in self.counts]
        return {"used": np.array(used)} | {
            f"each/{name}": np.array([row[name] for row in rows], dtype) for name in rows[0]
        }

    def record(self, used: Sequence[bool]) -> None:
        self.counts = [count + (not was) for count, was in zip(self.counts, used, strict=True)]

    def state(self) -> State:
        return {name: np.array(count) for name, count in zip(self._names, self.counts, strict=True) if count}


def _scalars(step: Step, missed: int) -> Mapping[str, float]:
    assert step.rule_scalars is not None
    return step.rule_scalars(step.number, missed)


def without_missed(state: State) -> State:
    return {name: array for name, array in state.items() if not name.startswith(MISSED)}
