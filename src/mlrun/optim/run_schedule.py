"""A schedule laid over one run: its clock, its horizon and its warm-up."""

import math
from dataclasses import dataclass

from mlrun.errors import users_code
from mlrun.optim.checks import check_schedule, is_shipped
from mlrun.optim.schedules import (
    Constant,
    Cosine,
    CosineRestarts,
    Linear,
    MultiStep,
    OneCycle,
    Plateau,
    Polynomial,
    Schedule,
    Step,
)
from mlrun.settings import SettingError


@dataclass(frozen=True)
class RunSchedule:
    """Warm-up scales the rate by (step + 1) / warmup_steps. A clock that counts steps starts when it ends."""

    schedule: Schedule
    lr: float
    total_steps: int
    steps_per_epoch: int

    def __post_init__(self) -> None:
        schedule = self.schedule
        if schedule.warmup_steps >= self.total_steps:
            raise SettingError(
                "scheduler.warmup_steps",
                f"is {schedule.warmup_steps}, which leaves nothing of the run's {self.total_steps} steps. Lower it.",
            )
        if not is_shipped(schedule):
            with users_code(f"scheduler: {schedule.name}"):
                check_schedule(schedule, self.lr, self.horizon)
        if isinstance(schedule, OneCycle) and (schedule.total_steps or self.horizon) < self.horizon:
            raise SettingError(
                "scheduler.total_steps",
                f"is {schedule.total_steps}, but the run lasts {self.horizon} {schedule.interval}s. "
                "Set it to null to follow the run.",
            )
        if (schedule.decay_start(self.horizon) or 0) < 0:
            raise SettingError(
                "scheduler",
                f"would begin its decay before its warm-up ends, in a run of {self.total_steps} steps. "
                "Shorten one of them, or lengthen the run.",
            )

    @property
    def horizon(self) -> int:
        if self.schedule.interval == "epoch":
            return math.ceil(self.total_steps / self.steps_per_epoch)
        return self.total_steps - self.schedule.warmup_steps

    @property
    def follows_length(self) -> bool:
        """Whether a longer run would have had other rates, with no `branch_step` to go back to."""
        rate, lr, horizon = self.schedule.rate, self.lr, self.horizon
        return self.branch_step is None and any(
            rate(tick, lr, horizon) != rate(tick, lr, 2 * horizon + 1) for tick in self._some_ticks
        )

    @property
    def _some_ticks(self) -> set[int]:
        return {self.horizon * part // 16 for part in range(16)} | {self.horizon - 1}

    def _ignores_lr(self) -> bool:
        rate, lr, horizon = self.schedule.rate, self.lr, self.horizon
        return all(rate(tick, lr, horizon) == rate(tick, 2 * lr or 1.0, horizon) for tick in self._some_ticks)

    @property
    def branch_step(self) -> int | None:
        """How many updates come before the decay. Every longer run shares them, and so can go on from there."""
        schedule, tick = self.schedule, self.schedule.decay_start(self.horizon)
        if tick is None:
            return None
        return tick * self.steps_per_epoch if schedule.interval == "epoch" else tick + schedule.warmup_steps

    def at(self, step: int, reductions: int = 0) -> tuple[float, float | None]:
        """The rate, and any cycled momentum, for the update that follows `step` finished ones."""
        schedule, warmup = self.schedule, self.schedule.warmup_steps
        if isinstance(schedule, Plateau):
            tick = reductions
        else:
            tick = step // self.steps_per_epoch if schedule.interval == "epoch" else max(0, step - warmup)
        rate = schedule.rate(tick, self.lr, self.horizon)
        return rate * (step + 1) / warmup if step < warmup else rate, schedule.momentum(tick, self.horizon)

    def notices(self) -> list[str]:
        """Settings that this schedule overrides, or that will do less than they seem to."""
        schedule, said = self.schedule, []
        length = f"the run lasts {self.horizon} {schedule.interval}s"
        if isinstance(schedule, OneCycle) and schedule.max_lr not in (None, self.lr):
            said.append("scheduler.max_lr sets the rate, so optimizer.lr is not used.")
        if not is_shipped(schedule) and self._ignores_lr():
            said.append(f"{schedule.name} does not use optimizer.lr: what rate() returns is the rate, not a factor.")
        if isinstance(schedule, OneCycle) and schedule.cycle_momentum:
            said.append("onecycle sets the optimizer's momentum (or first beta); cycle_momentum=false stops that.")
        if isinstance(schedule, Step) and schedule.step_size >= self.horizon:
            said.append(f"scheduler.step_size is never reached: {length}.")
        if isinstance(schedule, MultiStep) and max(schedule.milestones, default=self.horizon) >= self.horizon:
            said.append(f"Not all of scheduler.milestones are reached: {length}.")
        if isinstance(schedule, Cosine) and (schedule.T_max or self.horizon) < self.horizon - 1:
            said.append(f"The rate rises again after scheduler.T_max: {length}.")
        if isinstance(schedule, CosineRestarts) and (schedule.T_0 or 0) >= self.horizon:
            said.append(f"No restart is reached after scheduler.T_0: {length}.")
        if isinstance(schedule, Linear | Polynomial) and not schedule.rate(self.horizon - 1, 1.0, self.horizon):
            said.append(f"The rate is 0 after scheduler.total_iters: {length}.")
        return said

    def __str__(self) -> str:
        schedule = self.schedule
        clock = "" if isinstance(schedule, Constant | Plateau) else f" by {schedule.interval}"
        warmup = f" after {schedule.warmup_steps} warm-up steps" if schedule.warmup_steps else ""
        return f"{schedule.name} schedule{clock}{warmup}"
