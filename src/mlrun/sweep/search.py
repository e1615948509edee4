"""Optuna's TPE sampler and pruners, fed from the sweep's folder.

Each process builds its own study in memory. So there is no database and no lock on a shared file system, nothing
that a kill can leave half written, and a resumed search knows all that the first one learnt.
"""

import math
import random
import statistics
import warnings
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from mlrun.runs.metric_log import read_records
from mlrun.runs.record import FINISHED
from mlrun.sweep.axis import Axis
from mlrun.sweep.plan import Point, trial_name
from mlrun.sweep.state import SweepState

optuna.logging.set_verbosity(optuna.logging.ERROR)

_ATTEMPTS = 8  # of TPE at a point that has not been tried, before chance takes over


def losses(state: SweepState, number: int) -> list[float]:
    """A trial's monitored value at each validation, signed so that lower is better."""
    split, _, name = state.monitor.partition("/")
    records = read_records(state.trial_folder(number))
    return [_loss(state, record[name]) for record in records if record["split"] == split and name in record]


def _loss(state: SweepState, value: float | None) -> float:
    return math.inf if value is None else value if state.mode == "min" else -value


class Sampler:
    def __init__(self, state: SweepState) -> None:
        self._state, self._study = state, optuna.create_study()
        self._space = {axis.key: _distribution(axis) for axis in state.plan.axes}
        self._told: set[int] = set()
        self._running: dict[int, int] = {}  # the study's number for each point that has no result yet

    def propose(self, index: int) -> Point:
        """The same results and index always give the same point."""
        state, plan = self._state, self._state.plan
        tried = {point: other for other in range(plan.points) if (point := state.point(other)) is not None}
        for point, other in tried.items():
            if other not in self._told:
                self._tell(other, point)
        source = random.Random(f"{plan.search['seed']}/{index}")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._study.sampler = optuna.samplers.TPESampler(
                seed=int(source.random() * 2**32), n_startup_trials=plan.search["startup_trials"], constant_liar=True
            )
            for attempt in range(100_000):
                fresh = self._ask() if attempt < _ATTEMPTS else tuple(axis.draw(source) for axis in plan.axes)
                if fresh not in tried:
                    break
        return state.propose(index, fresh)

    def _tell(self, index: int, point: Point) -> None:
        """A point without a result is told as running, which TPE counts among the bad ones and so keeps away from."""
        result = self._result(index)
        if result is None and index in self._running:
            return
        if result is None:
            self._running[index] = len(self._study.get_trials(deepcopy=False))
        else:
            self._told.add(index)
            if index in self._running:
                self._study.tell(self._running.pop(index), state=TrialState.FAIL)
        params, outcome = dict(zip(self._space, point, strict=True)), result or {"state": TrialState.RUNNING}
        self._study.add_trial(create_trial(params=params, distributions=self._space, **outcome))

    def _ask(self) -> Point:
        trial = self._study.ask(self._space)
        self._study.tell(trial, state=TrialState.FAIL)  # which TPE passes over; the result is added once it is known
        return tuple(trial.params[key] for key in self._space)

    def _result(self, index: int) -> dict[str, Any] | None:
        state, trials = self._state, self._state.repeats_of(index)
        if trials[0].status == "pruned":
            curve = losses(state, state.plan.trials_of(index)[0])
            return {"state": TrialState.PRUNED, "intermediate_values": {len(curve): min(curve, default=math.inf)}}
        if any(trial.status == "failed" for trial in trials):  # as the worst, or TPE would keep going back there
            return {"state": TrialState.PRUNED, "intermediate_values": {0: math.inf}}
        if all(trial.status in FINISHED for trial in trials):
            return {"value": statistics.fmean(_loss(state, trial.value) for trial in trials)}
        return None


def _distribution(axis: Axis) -> BaseDistribution:
    if axis.count:
        ordered = axis.kind == "range"
        return IntDistribution(0, axis.count - 1) if ordered else CategoricalDistribution(range(axis.count))
    low, high = axis.values
    return (IntDistribution if axis.is_whole else FloatDistribution)(low, high, log=axis.log)


class Pruner:
    """Compares the first repeat of each point with those of the others, which have the same seed and fold."""

    def __init__(self, state: SweepState) -> None:
        self._state, self._halving = state, state.plan.search["pruner"] == "halving"
        self._start_study()

    def _start_study(self) -> None:
        search, self._monitor = self._state.plan.search, self._state.monitor
        pruner = (
            optuna.pruners.SuccessiveHalvingPruner(search["warmup_validations"], search["reduction_factor"])
            if self._halving
            else optuna.pruners.MedianPruner(search["startup_trials"], search["warmup_validations"])
        )
        self._study = optuna.create_study(pruner=pruner, sampler=optuna.samplers.RandomSampler())
        self._open: dict[int, tuple[optuna.Trial, int]] = {}  # with how many values each has reported
        self._closed: set[int] = set()

    def should_prune(self, number: int, refresh: bool = True) -> bool:
        """Called once the trial has logged a validation. With `refresh`, the others' logs are read again."""
        if refresh:
            self._catch_up(number)
        return self._report(number, decide=True)

    def _catch_up(self, number: int) -> None:
        state = self._state
        begun = {path.name for path in state.folder.iterdir()}
        firsts = (state.plan.trials_of(index)[0] for index in range(state.plan.points))
        others = [n for n in firsts if n not in self._closed and n != number and trial_name(n) in begun]
        state.refresh([*others, number])
        if state.monitor != self._monitor:  # which is known only once a trial has begun, or a command has reported it
            self._start_study()
        for other in others:
            self._report(other)
            trial = state.trials[other]
            if trial.status in FINISHED:
                whole = trial.status == "completed"
                value = _loss(state, trial.value) if whole else None
                self._study.tell(self._open.pop(other)[0], value, TrialState.COMPLETE if whole else TrialState.PRUNED)
                self._closed.add(other)

    def _report(self, number: int, decide: bool = False) -> bool:
        trial, reported = self._open.get(number) or (self._study.ask(), 0)
        curve, prune = losses(self._state, number), False
        for count in range(reported + 1, len(curve) + 1):
            trial.report(curve[count - 1], count)
            if self._halving or (decide and count == len(curve)):  # asking is what enters a trial in a rung
                prune = trial.should_prune()
        self._open[number] = trial, max(reported, len(curve))
        return prune
