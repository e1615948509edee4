"""What is left for the workers, in assignments: one trial, or several that may train as one stack."""

import heapq
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from mlrun.sweep.plan import as_text
from mlrun.sweep.state import SweepState
from mlrun.sweep.unstacked import keep_reason
from mlrun.training.stackable import MAX_TRIALS, MIN_TRIALS, may_shape_the_model


class Assignment(NamedTuple):
    trials: Sequence[int]
    stack: Sequence[int] = ()  # all the members, where these trials have been in a stack before


def in_parts(numbers: Sequence[int], most: int) -> list[Sequence[int]]:
    """As few as hold at most that many each, and as equal as can be."""
    parts = math.ceil(len(numbers) / most)
    return [numbers[len(numbers) * part // parts : len(numbers) * (part + 1) // parts] for part in range(parts)]


class Scheduler:
    """Goes by the swept values alone. The worker has the last word, since only it builds the models."""

    def __init__(self, state: SweepState, numbers: Sequence[int], workers: int) -> None:
        self._state, self._assignments = state, list[Assignment]()
        self._unstackable: set[Hashable] = set()
        # Whole rounds of equal stacks, so that no worker idles at the end.
        rounds = math.ceil(len(numbers) / (workers * MAX_TRIALS))
        self._size = math.ceil(len(numbers) / (workers * rounds)) if state.plan.stack and numbers else 1
        self.add(numbers)

    def __bool__(self) -> bool:
        return bool(self._assignments)

    def pop(self) -> Assignment:
        """Trials begin in the order of their numbers, as far as stacks allow."""
        assignment = heapq.heappop(self._assignments)
        trials, stack = assignment
        if len(trials) > 1 and not stack and self._stack_group(trials[0]) in self._unstackable:
            self.add(trials, singly=True)
            return self.pop()
        return assignment

    def add(self, numbers: Iterable[int], singly: bool = False) -> None:
        if singly:
            for number in numbers:
                heapq.heappush(self._assignments, Assignment([number]))
            return
        trials = self._state.trials
        # A kill may have come before all of a stack's members had a folder to record it in.
        stacks = {member: stack for stack in {trial.stack for trial in trials} for member in stack}
        groups: dict[tuple[tuple[int, ...], Hashable], list[int]] = {}
        for number in numbers:
            begun = trials[number].total_steps is not None
            stack = trials[number].stack if begun else stacks.get(number, ())
            stack_group = None if stack else number if begun or self._size < MIN_TRIALS else self._stack_group(number)
            groups.setdefault((stack, stack_group), []).append(number)
        reasons = set()
        for (stack, _), group in groups.items():
            for members in [group] if stack else in_parts(group, self._size):
                if stack or len(members) >= MIN_TRIALS:
                    heapq.heappush(self._assignments, Assignment(members, stack))
                else:
                    self.add(members, singly=True)
                    reasons.add(self._why_too_few(members[0]))
        for reason in filter(None, reasons):
            keep_reason(self._state.folder, reason)

    def never_stack_like(self, number: int) -> None:
        self._unstackable.add(self._stack_group(number))

    def _why_too_few(self, number: int) -> str | None:
        plan = self._state.plan
        if not plan.stack or self._state.trials[number].total_steps is not None:
            return None
        if self._size < MIN_TRIALS:
            return f"a stack takes at least {MIN_TRIALS} trials for each worker"
        if plan.sampler == "tpe":
            return f"TPE stacks only the seeds of one setting, and a stack takes at least {MIN_TRIALS}"
        keys = [key for key, value in self._state.overrides(number).items() if may_shape_the_model(key, value)]
        alike = f"with the same {' and '.join(keys)}" if keys else "that can begin together"
        return f"a stack takes at least {MIN_TRIALS} trials {alike}"

    def _stack_group(self, number: int) -> Hashable:
        """Equal for trials that seem to differ only in numbers, and that need not wait for one another's results."""
        plan, index = self._state.plan, self._state.plan.point_of(number)
        if plan.sampler == "tpe":
            return "point", index
        # The median pruner compares only with trials that have completed.
        wave = index // max(1, plan.search["startup_trials"]) if plan.search["pruner"] == "median" else 0
        settings = self._state.overrides(number).items()
        return wave, tuple((key, as_text(value)) for key, value in settings if may_shape_the_model(key, value))
