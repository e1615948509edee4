"""The training loader's batches, pass after pass, and the way back to a saved position among them.

A position holds a running checksum of all the batches before it, and marks from which the reading can start again: the
start of its pass, and a state of the loader's own from a little earlier. A resume reads forward from the nearest mark,
and believes that mark only if it arrives at the same checksum. So a state that drops a shuffle buffer is found out.
"""

import contextlib
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlrun.engines.torch.packing import pack, unpack
from mlrun.errors import RunError
from mlrun.graph import Arrays
from mlrun.redaction import redact_secrets
from mlrun.tasks.loaders.batches import checksum
from mlrun.tasks.loaders.loader import Batching, Loader

log = logging.getLogger(__name__)

# The loader's own state is taken this often, and is saved once as many batches have followed that can check it.
STATE_EVERY = 32


class Mark(NamedTuple):
    place: int  # batches before it in its pass
    checksum: int
    saved: Arrays  # at place 0, what earlier passes have changed in the loader's attributes; else its own state


class Position(NamedTuple):
    passes: int  # finished ones
    place: int
    checksum: int
    counters: int
    marks: Sequence[Mark]

    def saved(self) -> tuple[dict[str, Any], Arrays]:
        arrays = {f"{mark.place}/{name}": array for mark in self.marks for name, array in mark.saved.items()}
        return self._asdict() | {"marks": [[mark.place, mark.checksum] for mark in self.marks]}, arrays

    @classmethod
    def restored(cls, record: Mapping[str, Any], arrays: Arrays) -> "Position":
        def saved_at(place: int) -> Arrays:
            start = f"{place}/"
            return {name.removeprefix(start): np.array(arrays[name]) for name in arrays if name.startswith(start)}

        return cls(**{**record, "marks": [Mark(place, sum_, saved_at(place)) for place, sum_ in record["marks"]]})


class Reader:
    def __init__(self, loader: Loader, seed: int, batching: Batching, length: int | None) -> None:
        self._loader, self._seed, self._batching, self._length = loader, seed, batching, length
        self._open = contextlib.ExitStack()
        self._number = self._place = self._checksum = 0
        self._marks: list[Mark] = []  # the start of this pass, and the last two states

    def close(self) -> None:
        self._open.close()

    def position(self) -> Position:
        start, *states = self._marks
        checkable = [mark for mark in states if self._place - mark.place >= STATE_EVERY]
        return Position(self._number, self._place, self._checksum, self._passes.counters(), [start, *checkable[-1:]])

    def take(self, count: int) -> list[Arrays]:
        """The next batches: fewer than `count` where the pass ends."""
        if batches := list(itertools.islice(iter(self._next, None), count)):
            return batches
        self._next_pass()
        if batches := list(itertools.islice(iter(self._next, None), count)):
            return batches
        raise RunError(
            "The training loader gives no batch in its second pass. Let its __iter__ start again each time, "
            "or lower trainer.max_steps."
        )

    def seek(self, goal: Position | None, must_stop: Callable[[], bool]) -> bool:
        """Goes to a position, or to the start. Returns False if `must_stop` said so first."""
        if goal is None:
            self._restart(0, ())
            return True
        ways = [goal.marks[:count] for count in range(len(goal.marks), 0, -1)]
        if goal.passes:
            ways.append([])  # from the run's start
        for marks in ways:
            try:
                self._restart(goal.passes if marks else 0, marks)
                if not self._read_to(goal, must_stop):
                    return False
            except Exception as error:  # a state may be for another number of workers
                if len(marks) < 2:
                    raise
                log.info("The training loader cannot go on from its own state: %s", error)
                continue
            if self._checksum == goal.checksum and (len(marks) < 2 or self._passes.counters() == goal.counters):
                return True
            if len(marks) == 2:
                log.info("The training loader's own state leaves something out, such as a shuffle buffer.")
        log.warning(
            "The training loader gives other batches than it did before the run stopped, so the rest of the run "
            "differs from an unbroken one. Its data or settings have changed, or it has a generator without a seed."
        )
        return True

    def _restart(self, number: int, marks: Sequence[Mark]) -> None:
        self._open.close()
        self._passes = self._open.enter_context(self._loader.reading(self._seed, self._batching))
        self._marks = list(marks) or [Mark(0, 0, {})]
        self._number, (self._place, self._checksum, saved) = number, self._marks[-1]
        self._loader.attributes.restore(unpack(self._marks[0].saved, "attributes"))
        self._passes.begin(number, unpack(saved) if self._place else None)

    def _read_to(self, goal: Position, must_stop: Callable[[], bool]) -> bool:
        if self._number < goal.passes:
            log.info("Reading the training loader forward from the run's start, since it carries state between passes.")
        elif goal.place - self._place >= 2 * STATE_EVERY:
            log.info("Reading the training loader forward by %s batches.", f"{goal.place - self._place:,}")
        while (self._number, self._place) < (goal.passes, goal.place):
            if must_stop():
                return False
            if self._next() is None:
                if self._number == goal.passes:
                    break
                self._next_pass()
        return True

    def _next(self) -> Arrays | None:
        batch = self._passes.next()
        if batch is not None:
            self._place, self._checksum = self._place + 1, checksum(batch, self._checksum)
            if self._place % STATE_EVERY == 0 and (saved := _packed(self._passes.state())):
                self._marks = [self._marks[0], *self._marks[1:][-1:], Mark(self._place, self._checksum, saved)]
        return batch

    def _next_pass(self) -> None:
        if self._number == 0 and self._length not in (None, self._place):
            log.warning(
                "The training loader gave %d batches, but its length says %d. Epochs are counted by that length, "
                "and each goes on where the last one ended.",
                self._place,
                self._length,
            )
        changes = self._loader.attributes.changes()
        self._number, self._place = self._number + 1, 0
        self._marks = [Mark(0, self._checksum, _packed({"attributes": changes}) if changes else {})]
        self._passes.begin(self._number)


def _packed(tree: Mapping[str, Any] | None) -> Arrays:
    """Nothing, if a checkpoint cannot or must not hold it. A resume then reads forward from further back."""
    try:
        arrays = pack(tree or {})
    except RunError:
        return {}
    texts = [array.tobytes().decode() for name, array in arrays.items() if name.endswith("/tree")]
    return arrays if all(redact_secrets(text) == text for text in texts) else {}
