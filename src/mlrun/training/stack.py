"""Several trials' Loops as one Stepping, for a Program that has a leading trial axis.

The trials go in lock-step, and each Loop hears of its steps a span at a time: a step of a small trial takes less time
than telling its Loop would. Spans end at steps that follow from the settings, so sums round alike after a resume.
"""

import contextlib
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from mlrun.data.source import Batches, Microbatch
from mlrun.graph import Arrays, State
from mlrun.training.engine import Outcome, Step
from mlrun.training.scores import Scores, is_target
from mlrun.training.step_loop import StepLoop

_SPAN = 64  # the most steps, or scored microbatches, whose outputs wait in memory

Scored = Sequence[tuple[Microbatch, Arrays]]


class Stack:
    """A slot without a Loop is computed and thrown away, so that the others keep their positions and their rounding.

    It is done as soon as any Loop is, or at the end of the span that reaches step `until`.
    """

    def __init__(self, slots: Sequence[StepLoop | None], until: float = math.inf) -> None:
        self._size, self._until = len(slots), until
        self._loops = {slot: loop for slot, loop in enumerate(slots) if loop}
        self._span: _Span | None = None

    @property
    def done(self) -> bool:
        return not self._span and (any(loop.done for loop in self._loops.values()) or self._step >= self._until)

    @property
    def validation_due(self) -> bool:
        return not self._span and bool(self._validating())

    @property
    def save_due(self) -> bool:
        return not self._span and any(loop.save_due for loop in self._loops.values())

    def next_steps(self, limit: int, state: Callable[[], State]) -> list[Step]:
        if not self._span:
            # After a kill some checkpoints are newer than others. Those trials wait for the rest to catch up.
            first = self._step
            level = {slot: loop for slot, loop in self._loops.items() if loop.progress.step == first}
            ahead = (loop.progress.step for loop in self._loops.values() if loop.progress.step > first)
            lead = next(iter(level.values()))
            end = min(lead.next_event(first), first + _SPAN - first % lead.steps_per_epoch % _SPAN, *ahead)
            self._span = _Span(level, self._size, range(first, end))
        return self._span.next_steps(limit)

    def after_steps(self, steps: Sequence[Step], outcomes: Sequence[Outcome]) -> None:
        assert self._span
        for step, outcome in zip(steps, outcomes, strict=False):
            self._span.count(step, outcome)
        if self._span.ended:
            self._span.report()
            self._span = None

    def scoring(self, split: str) -> Iterator[Microbatch]:
        readers, places = _distinct(self._validating(), self._size, _seed)
        for batches in zip(*(loop.scoring(split) for loop in readers), strict=True):
            yield _stacked(batches, places)

    def after_validation(self, scored: Iterable[tuple[Microbatch, Arrays]]) -> None:
        loops, remaining = self._validating(), iter(scored)
        scores = {slot: Scores(loop.feed.accumulator()) for slot, loop in loops.items()}
        while part := list(itertools.islice(remaining, _SPAN)):
            for slot, batch, outputs in _by_slot(part, loops):
                with isolating(loops[slot]):
                    scores[slot].add(batch, outputs)
        for slot, loop in self._validating().items():
            with isolating(loop):
                loop.validated(scores[slot].values())

    def save(self, state: State) -> None:
        for slot, loop in self._loops.items():
            if loop.save_due:
                with isolating(loop):
                    loop.save(slot_of(state, slot))

    @property
    def _step(self) -> int:
        return min(loop.progress.step for loop in self._loops.values())

    def _validating(self) -> dict[int, StepLoop]:
        return {slot: loop for slot, loop in self._loops.items() if loop.validation_due and not loop.failure}


class _Span:
    """Steps that the same trials take, and that none of their Loops needs to hear of until the last."""

    def __init__(self, loops: dict[int, StepLoop], size: int, steps: range) -> None:
        self._loops, self._steps, self._taken = loops, steps, 0
        self._active = np.isin(np.arange(size), list(loops))
        self._readers, self._places = _distinct(loops, size, _seed)
        self._scored: list[tuple[Microbatch, Arrays]] = []
        self._reports: Arrays = {}
        distinct, places = _distinct(loops, size, lambda loop: loop.hyperparameter_key)
        values = [[loop.hyperparameters(step) for loop in distinct] for step in steps]
        self._hyper = {
            name: np.array([[each[name] for each in row] for row in values])[:, places] for name in values[0][0]
        }

    @property
    def ended(self) -> bool:
        return self._taken == len(self._steps) or not self._loops

    def next_steps(self, limit: int) -> list[Step]:
        return [self._step(step) for step in self._steps[self._taken :][:limit]]

    def count(self, step: Step, outcome: Outcome) -> None:
        self._taken += 1
        self._reports = outcome.reports
        for batch, outputs in zip(step.microbatches, outcome.outputs, strict=True):
            targets = {name: array for name, array in batch.arrays.items() if is_target(name)}
            self._scored.append((batch._replace(arrays=targets), outputs))
        finite = outcome.reports["finite"]
        if not finite.all():
            for slot in np.flatnonzero(self._active & ~finite).tolist():
                self._loops.pop(slot).diverge(step.number + 1)
            self._active = self._active & finite

    def report(self) -> None:
        for slot, batch, outputs in _by_slot(self._scored, self._loops):
            with isolating(self._loops[slot]):
                reports = {name: values[slot] for name, values in self._reports.items()}
                rate = float(self._hyper["hyper/lr"][-1, slot])
                self._loops[slot].count(self._taken, [(batch, outputs)], rate, reports)

    def _step(self, step: int) -> Step:
        draws = zip(*(loop.feed.draw(step).microbatches for loop in self._readers), strict=True)
        hyper = {name: values[step - self._steps.start] for name, values in self._hyper.items()}
        return Step([_stacked(batches, self._places) for batches in draws], hyper | {"active": self._active}, {}, step)


def stack_states(states: Sequence[State]) -> State:
    return {name: np.array([state[name] for state in states]) for name in states[0]}


def slot_of(state: State, slot: int) -> State:
    """A copy, since a view would keep all the trials' arrays in memory."""
    return {name: array[slot, ...].copy() for name, array in state.items()}


def _seed(loop: StepLoop) -> int:
    """The trials of a stack have one data set, so those of one seed draw the same batches and noise."""
    assert isinstance(loop.feed.source, Batches)
    return loop.feed.source.seed


def _distinct(
    loops: dict[int, StepLoop], size: int, key: Callable[[StepLoop], Any]
) -> tuple[list[StepLoop], np.ndarray]:
    """One Loop for each value of `key`, and which of them stands for each slot."""
    found: dict[Hashable, tuple[int, StepLoop]] = {}
    places = np.zeros(size, int)
    for slot, loop in loops.items():
        places[slot] = found.setdefault(key(loop), (len(found), loop))[0]
    return [loop for _, loop in found.values()], places


def _stacked(batches: Sequence[Microbatch], places: np.ndarray) -> Microbatch:
    arrays = {name: np.array([batch.arrays[name] for batch in batches]).take(places, 0) for name in batches[0].arrays}
    return batches[0]._replace(arrays=arrays)


def _by_slot(scored: Scored, slots: Iterable[int]) -> Iterator[tuple[int, Microbatch, Arrays]]:
    """For each slot, the real rows of all the microbatches as one, with the targets and what the Loop reads."""

    def joined(parts: Sequence[Arrays], kinds: tuple[str, ...]) -> Arrays:
        return {
            name: np.concatenate(
                [part[name][:, : batch.real] for part, (batch, _) in zip(parts, scored, strict=True)], 1
            )
            for name in parts[0]
            if name.partition("/")[0] in kinds
        }

    targets = joined([batch.arrays for batch, _ in scored], ("y", "w"))
    outputs = joined([each for _, each in scored], ("term", "count", "prediction"))
    real, key = sum(batch.real for batch, _ in scored), scored[0][0].key
    for slot in slots:
        own_targets, own = ({name: array[slot] for name, array in each.items()} for each in (targets, outputs))
        yield slot, Microbatch(own_targets, real, key), own


@contextlib.contextmanager
def isolating(loop: StepLoop) -> Iterator[None]:
    """What goes wrong with one trial, in a metric or in its folder, ends that trial and no other."""
    try:
        yield
    except (Exception, SystemExit) as error:
        loop.failure = loop.failure or error
