"""Learning-rate schedules as pure functions of a clock. Settings and results are those of torch's schedulers."""

import math
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

from mlrun.settings import Count, Fraction, Index, NonNegative, Positive, Range, SettingError

Interval = Literal["step", "epoch"]
Mode = Literal["min", "max"]


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """A learning-rate schedule: its settings as fields, and the rate as a function of the clock alone."""

    name: ClassVar[str]
    interval: Interval = "step"
    """Whether the schedule advances with each step or each epoch. Its other keys count in that unit."""
    warmup_steps: Index = 0
    """Scales the rate of the first N steps by 1/N, 2/N and so on. With `interval: step`, the schedule begins only when
    these steps are over."""

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)

    def rate(self, tick: int, lr: float, horizon: int) -> float:
        """The rate once the clock has ticked `tick` times, in a run of `horizon` ticks."""
        return lr

    def momentum(self, tick: int, horizon: int) -> float | None:
        """What replaces the optimizer's momentum, if anything does."""
        return None

    def decay_start(self, horizon: int) -> int | None:
        """The tick before which any longer run has the same rates, if a run is to be extended from there."""
        return None


@dataclass(frozen=True, kw_only=True)
class Constant(Schedule):
    name = "constant"


@dataclass(frozen=True, kw_only=True)
class Step(Schedule):
    name = "step"
    interval: Interval = "epoch"
    step_size: Count
    """Epochs or steps between reductions."""
    gamma: Positive = 0.1
    """Each reduction multiplies the rate by this."""

    def rate(self, tick: int, lr: float, horizon: int) -> float:
        return lr * _power(self.gamma, tick // self.step_size)


@dataclass(frozen=True, kw_only=True)
class MultiStep(Schedule):
    name = "multistep"
    interval: Interval = "epoch"
    milestones: tuple[Index, ...]
    """The epochs or steps after which the rate is reduced."""
    gamma: Positive = 0.1
    """Each reduction multiplies the rate by this."""

    def rate(self, tick: int, lr: float, horizon: int) -> float:
        return lr * _power(self.gamma, sum(milestone <= tick for milestone in self.milestones))


@dataclass(frozen=True, kw_only=True)
class Exponential(Schedule):
    name = "exponential"
    interval: Interval = "epoch"
    gamma: Positive
    """Multiplies the rate at each epoch or step."""

    def rate(self, tick: int, lr: float, horizon: int) -> float:
        return lr * _power(self.gamma, tick)


@dataclass(frozen=True, kw_only=True)
class Cosine(Schedule):
    name = "cosine"
    T_max: Count | None = None
    """How long the fall takes. By default, the whole run."""
    eta_min: NonNegative = 0.0
    """The rate at its end."""

    def rate(self, tick: int, lr: float, horizon: int) -> float:
        return _cosine(lr, self.eta_min, tick / (self.T_max or horizon))


@dataclass(frozen=True, kw_only=True)
class CosineRestarts(Schedule):
    name = "cosine_restarts"
    T_0: Count | None = None
    """The first cycle's length. Set this or `num_cycles`."""
    num_cycles: Annotated[int, Range(at_least=1, at_most=1000)] | None = None
    """Cycles in the run: 3, if `T_0` is not set either."""
    T_mult: Count = 1
    """Each cycle is this many times as long as the one before."""
    eta_min: NonNegative = 0.0
    """The rate at a cycle's end."""

    def __post_init__(self) -> None:
        if self.T_0 and self.num_cycles:
            raise SettingError("num_cycles", "and T_0 both set the length of a cycle. Remove one.")

    def rate(self, tick: int, lr: float, horizon: int) -> float:
        # In whole numbers, so that rounding never moves a restart: a tick is `scale` units.
        scale = 1 if self.T_0 else sum(self.T_mult**cycle for cycle in range(self.num_cycles or 3))
        place, length = tick * scale, self.T_0 or horizon
        while self.T_mult > 1 and place >= length:
            place, length = place - length, length * self.T_mult
        return _cosine(lr, self.eta_min, place % length / length)


@dataclass(frozen=True, kw_only=True)
class Linear(Schedule):
    name = "linear"
    start_factor: NonNegative = 1.0
    """Multiplies the rate at the start. Unlike torch's, the defaults make the rate fall."""
    end_factor: NonNegative = 0.0
    """Multiplies the rate at the end."""
    total_iters: Count | None = None
    """How long the change takes. By default, the whole run."""

    def rate(self, tick: int, lr: float, horizon: int) -> float:
        progress = min(1, tick / (self.total_iters or horizon))
        return lr * (self.start_factor + (self.end_factor - self.start_factor) * progress)


@dataclass(frozen=True, kw_only=True)
class Polynomial(Schedule):
    name = "polynomial"
    power: Positive = 1.0
    """The exponent of the share of the time that is left."""
    total_iters: Count | None = None
    """How long the fall takes. By default, the whole run."""
    eta_min: NonNegative = 0.0
    """The rate at its end."""

    def rate(self, tick: int, lr: float, horizon: int) -> float:
        left = max(0, 1 - tick / (self.total_iters or horizon))
        return self.eta_min + (lr - self.eta_min) * left**self.power


@dataclass(frozen=True, kw_only=True)
class WarmupStableDecay(Schedule):
    """Constant after warm-up, and then a decay over the last part of the run."""

    name = "wsd"
    decay_fraction: Annotated[float, Range(above=0, at_most=1)] | None = None
    """The share of the run that the decay takes: 0.2, if `decay_steps` is not set either."""
    decay_steps: Count | None = None
    """The decay's length, in the place of `decay_fraction`."""
    decay_type: Literal["linear", "cosine", "1-sqrt"] = "linear"
    """The decay's shape, as in transformers."""
    min_lr_ratio: Fraction = 0.0
    """The last rate, as a share of `optimizer.lr`."""

    def __post_init__(self) -> None:
        if self.interval != "step":
            raise SettingError("interval", "does not apply to wsd, which counts steps. Remove it.")
        if self.decay_fraction and self.decay_steps:
            raise SettingError("decay_steps", "and decay_fraction both set the length of the decay. Remove one.")

    def decay_start(self, horizon: int) -> int:
        steps = self.decay_steps or round((self.decay_fraction or 0.2) * (self.warmup_steps + horizon))
        return horizon - max(1, steps)

    def rate(self, tick: int, lr: float, horizon: int) -> float:
        start = self.decay_start(horizon)
        if tick <= start:
            return lr
        progress = min(1, (tick - start) / (horizon - start))
        left = {"linear": 1 - progress, "cosine": _cosine(1, 0, progress), "1-sqrt": 1 - math.sqrt(progress)}
        return lr * (self.min_lr_ratio + (1 - self.min_lr_ratio) * left[self.decay_type])


@dataclass(frozen=True, kw_only=True)
class OneCycle(Schedule):
    name = "onecycle"
    max_lr: Positive | None = None
    """The peak rate. By default, `optimizer.lr`."""
    total_steps: Count | None = None
    """The cycle's length. By default, the whole run."""
    pct_start: Annotated[float, Range(at_least=0, at_most=1)] = 0.3
    """The share of the cycle in which the rate rises."""
    anneal_strategy: Literal["cos", "linear"] = "cos"
    """The shape of the rise and the fall."""
    cycle_momentum: bool = True
    """Moves the optimizer's momentum against the rate."""
    base_momentum: Annotated[float, Range(above=0, below=1)] = 0.85
    """The momentum at the peak rate."""
    max_momentum: Annotated[float, Range(above=0, below=1)] = 0.95
    """The momentum at the start and the end."""
    div_factor: Positive = 25.0
    """The first rate is the peak divided by this."""
    final_div_factor: Positive = 1e4
    """The last rate is the first divided by this."""
    three_phase: bool = False
    """Falls back to the first rate as fast as it rose, and then to the last."""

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
    mode: Mode | None = None
    """Whether lower or higher is better. By default, as for `trainer.monitor`."""
    factor: Annotated[float, Range(above=0, below=1)] = 0.1
    """Each reduction multiplies the rate by this."""
    patience: Index = 10
    """Validations without an improvement that may pass before a reduction."""
    threshold: NonNegative = 1e-4
    """The least change that counts as an improvement."""
    threshold_mode: Literal["rel", "abs"] = "rel"
    """Whether that is relative to the best value, or absolute."""
    cooldown: Index = 0
    """Validations after a reduction that do not count against `patience`."""
    min_lr: NonNegative = 0.0
    """The lowest rate."""
    eps: NonNegative = 1e-8
    """A reduction smaller than this is not made."""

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
