"""A StepLoop whose steps go to the engine several at once, for steps that take less time than handing them out would.

Each microbatch is read as it would be alone, and its sums are added in turn. So no number depends on where spans end.
"""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from mlrun.data.keys import generator_state, uniform_rows
from mlrun.data.source import Batches, Microbatch
from mlrun.data.span import Span, reads_spans, scoring_spans, training_span
from mlrun.graph import Arrays, Graph, State
from mlrun.training.engine import Outcome, Step
from mlrun.training.loop import ScoringInterrupted
from mlrun.training.noise import STEP
from mlrun.training.step_loop import StepLoop

_KEPT_BYTES = 2**20  # of a validation split that is read only once

Made = TypeVar("Made")


def takes_spans(loop: object) -> bool:
    return isinstance(loop, StepLoop) and reads_spans(loop.feed.source)


class Spans:
    """Each Step that it gives stands for a run of them: a Span, and a vector of each hyperparameter.

    The trials of a stack have one data set and one timing, and leave in `drawn` what others of them would make too.
    """

    def __init__(self, loop: StepLoop, limit: int, drawn: dict[Hashable, Any] | None = None) -> None:
        assert isinstance(loop.feed.source, Batches)
        self._loop, self._source, self._limit, self._drawn = loop, loop.feed.source, limit, drawn

    def __getattr__(self, name: str) -> Any:
        """All else is the Loop's own: when to validate, save and stop, and doing so."""
        return getattr(self._loop, name)

    def next_steps(self, limit: int, state: Callable[[], State]) -> list[Step]:
        loop, first = self._loop, self._loop.progress.step
        span = self._once(("span", self._source.seed, first), lambda: self._span(first))
        steps = range(first, first + span.length)
        hyper = self._once((steps, loop.hyperparameter_key), lambda: self._hyperparameters(steps))
        return [Step([span], hyper, {}, first)]

    def after_steps(self, steps: Sequence[Step], outcomes: Sequence[Outcome]) -> None:
        """The outcome ends with any step that was not finite."""
        ((step,), ((outputs, reports),)), loop = (steps, outcomes), self._loop
        taken = len(reports["finite"])
        if not reports["finite"][-1]:
            loop.progress.step += taken - 1
            loop.diverge(step.number + taken)
            return
        last = {name: values[-1] for name, values in reports.items()}
        loop.count(taken, [(step.microbatches[0], outputs[0])], float(step.hyper["hyper/lr"][-1]), last)

    def scoring(self, split: str) -> Iterator[Microbatch]:
        loop = self._loop
        for span in self._kept or self._validation_spans():
            if loop.scoring_must_stop():
                loop.interrupt()
                raise ScoringInterrupted
            yield _completed(span, loop.feed.program.graphs("eval")[span.rows], [loop.progress.step] * span.length)

    def _once(self, key: Hashable, make: Callable[[], Made]) -> Made:
        if self._drawn is None:
            return make()
        if key not in self._drawn:
            self._drawn[key] = make()
        return self._drawn[key]

    def _span(self, first: int) -> Span:
        span = training_span(self._source, first, min(self._limit, self._loop.next_event(first) - first))
        return _completed(span, self._loop.feed.program.graphs("train")[span.rows], range(first, first + span.length))

    def _hyperparameters(self, steps: range) -> Arrays:
        feed, reductions = self._loop.feed, self._loop.progress.plateau["reductions"]
        return feed.update.hyperparameters_over(steps, [feed.run_schedule.at(step, reductions) for step in steps])

    def _validation_spans(self) -> Iterator[Span]:
        if "val" in self._source.scored_splits:
            yield from scoring_spans(self._source, "val", self._loop.settings.trainer.max_val_batches, self._limit)

    @functools.cached_property
    def _kept(self) -> list[Span]:
        spans, size = [], 0
        for span in self._validation_spans():
            spans.append(span)
            size += sum(array.nbytes for array in span.arrays.values())
            if size > _KEPT_BYTES:
                return []
        return spans


def _completed(span: Span, graph: Graph, steps: Sequence[int]) -> Span:
    """With the Graph's inputs that are not data."""
    arrays = {STEP: np.array(steps)} if STEP in graph.inputs else {}
    for name, node in graph.noise.items():
        if span.key.split == "train":
            states = b"".join(generator_state(key, name) for key in span.each_key())
            arrays[f"generator/{name}"] = np.frombuffer(states, "<u8").reshape(-1, 4)
        else:
            arrays[name] = np.array([uniform_rows(key, name, node.shape, span.rows) for key in span.each_key()])
    return span._replace(arrays=span.arrays | arrays) if arrays else span
