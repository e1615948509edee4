"""Learning-rate schedules as pure functions of a clock. Settings and results are those of torch's schedulers."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

from mlrun.settings import Count, Index, NonNegative, Positive, Range, SettingError

Interval = Literal["step", "epoch"]
Mode = Literal["min", "max"]


@dataclass(frozen=True, kw_only=True)
class Schedule:
    name: ClassVar[str]
    interval: Interval = "step"
    warmup_steps: Index = 0

    def rate(self, tick: int, lr: float, horizon: int) -> float:
        """The rate once the clock has ticked `tick` times, in a run of `horizon` ticks."""
        return lr

    def momentum(self, tick: int, horizon: int) -> float | None:
        """What replaces the optimizer's momentum, if anything does."""
        return None


@dataclass(frozen=True, kw_only=True)
class Constant(Schedule):
    name = "constant"


@dataclass(frozen=True, kw_only=True)
class Step(Schedule):
    name = "step"
    interval: Interval = "epoch"
    step_size: Count
    gamma: Positive = 0.1

    def rate(self, tick: int, lr: float, horizon: int) -> float:
        return lr * _power(self.gamma, tick // self.step_size)


@dataclass(frozen=True, kw_only=True)
class MultiStep(Schedule):
    name = "multistep"
    interval: Interval = "epoch"
    milestones: tuple[Index, ...]
    gamma: Positive = 0.1

    def rate(self, tick: int, lr: float, horizon: int) -> float:
        return lr * _power(self.gamma, sum(milestone <= tick for milestone in self.milestones))


@dataclass(frozen=True, kw_only=True)
class Exponential(Schedule):
    name = "exponential"
    interval: Interval = "epoch"
    gamma: Positive

    def rate(self, tick: int, lr: float, horizon: int) -> float:
        return lr * _power(self.gamma, tick)


@dataclass(frozen=True, kw_only=True)
class Cosine(Schedule):
    name = "cosine"
    T_max: Count | None = None
    eta_min: NonNegative = 0.0

    def rate(self, tick: int, lr: float, horizon: int) -> float:
        return _cosine(lr, self.eta_min, tick / (self.T_max or horizon))


@dataclass(frozen=True, kw_only=True)
class OneCycle(Schedule):
    name = "onecycle"
    max_lr: Positive | None = None
    total_steps: Count | None = None
    pct_start: Annotated[float, Range(at_least=0, at_most=1)] = 0.3
    anneal_strategy: Literal["cos", "linear"] = "cos"
    cycle_momentum: bool = True
    base_momentum: Annotated[float, Range(above=0, below=1)] = 0.85
    max_momentum: Annotated[float, Range(above=0, below=1)] = 0.95
    div_factor: Positive = 25.0
    final_div_factor: Positive = 1e4
    three_phase: bool = False

    def __post_init__(self) -> None:
        if self.three_phase and self.pct_start >= 0.5:
            raise SettingError("pct_start", "must be below 0.5 with three_phase, to leave room for the last phase.")

    def rate(self, tick: int, lr: float, horizon: int) -> float:
        peak = self.max_lr or lr
        start = peak / self.div_factor
        return self._between(start, peak, start / self.final_div_factor, tick, horizon)

    def momentum(self, tick: int, horizon: int) -> float | None:
        if not self.cycle_momentum:
            return None
        return self._between(self.max_momentum, self.base_momentum, self.max_momentum, tick, horizon)

    def _between(self, start: float, turn: float, end: float, tick: int, horizon: int) -> float:
        total = self.total_steps or horizon
        rise = self.pct_start * total - 1
        knots = [(0.0, start), (rise, turn), *[(2 * rise, start)] * self.three_phase, (total - 1.0, end)]
        phase = next((number for number in range(1, len(knots)) if tick <= knots[number][0]), len(knots) - 1)
        (first, before), (last, after) = knots[phase - 1], knots[phase]
        progress = (tick - first) / (last - first) if last > first else 1.0
        if self.anneal_strategy == "linear":
            return before + (after - before) * progress
        return _cosine(before, after, progress)


@dataclass(frozen=True)
class PlateauRecord:
    best: float | None = None
    bad: int = 0  # observations since the best
    cooling: int = 0
    reductions: int = 0


@dataclass(frozen=True, kw_only=True)
class Plateau(Schedule):
    """Its clock is the number of reductions so far, so a new `lr` on resume takes effect here too."""

    name = "plateau"
    mode: Mode | None = None  # that of the monitored value
    factor: Annotated[float, Range(above=0, below=1)] = 0.1
    patience: Index = 10
    threshold: NonNegative = 1e-4
    threshold_mode: Literal["rel", "abs"] = "rel"
    cooldown: Index = 0
    min_lr: NonNegative = 0.0
    eps: NonNegative = 1e-8

    def __post_init__(self) -> None:
        if self.interval != "step":
            raise SettingError("interval", "does not apply to plateau, whose patience counts validations. Remove it.")

    def rate(self, tick: int, lr: float, horizon: int) -> float:
        for _ in range(tick):
            lower = max(lr * self.factor, self.min_lr)
            if lr - lower <= self.eps:
                break
            lr = lower
        return lr

    def observe(self, record: PlateauRecord, value: float, mode: Mode) -> PlateauRecord:
        if self._improves(value, record.best, mode):
            record = replace(record, best=value, bad=0)
        else:
            record = replace(record, bad=record.bad + 1)
        if record.cooling:
            return replace(record, cooling=record.cooling - 1, bad=0)
        if record.bad > self.patience:
            return replace(record, cooling=self.cooldown, bad=0, reductions=record.reductions + 1)
        return record

    def _improves(self, value: float, best: float | None, mode: Mode) -> bool:
        if best is None or not math.isfinite(value):
            return math.isfinite(value)
        margin = self.threshold * best if self.threshold_mode == "rel" else self.threshold
        return value < best - margin if mode == "min" else value > best + margin


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * progress)) / 2


def _power(base: float, exponent: int) -> float:
    """Infinite rather than an exception, so that a rate that runs away ends as any divergence does."""
    try:
        return base**exponent
    except OverflowError:
        return math.inf
