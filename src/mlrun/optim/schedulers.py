"""Schedulers for hand-written loops: thin objects over the schedules that runs use, with torch's arguments."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from mlrun import settings
from mlrun.optim import schedules
from mlrun.optim.optimizers import Optimizer


class Scheduler:
    def __init__(self, optimizer: Optimizer, kind: type[schedules.Schedule], /, **options: Any) -> None:
        if "interval" in options or "warmup_steps" in options:
            raise ValueError("interval and warmup_steps belong to a run's config; here, each step() is one tick")
        self.optimizer = optimizer
        self._schedule = settings.build(kind, options)
        self._base = optimizer.lr
        self._move_to(0)

    def step(self) -> None:
        self._move_to(self._tick + 1)

    def get_last_lr(self) -> list[float]:
        return [self.optimizer.lr]

    def state_dict(self) -> dict[str, Any]:
        return {"tick": self._tick, "base": self._base}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._base = state["base"]
        self._move_to(state["tick"])

    def _move_to(self, tick: int) -> None:
        self._tick = tick
        # Horizons are always given here, so the run's length is not needed.
        self.optimizer.lr = self._schedule.rate(tick, self._base, horizon=1)
        momentum = self._schedule.momentum(tick, horizon=1)
        if momentum is not None:
            if self.optimizer._rule.with_momentum(momentum) is self.optimizer._rule:
                raise ValueError(f"{self.optimizer._rule.name} has no momentum to cycle; pass cycle_momentum=False")
            self.optimizer._rule = self.optimizer._rule.with_momentum(momentum)


class StepLR(Scheduler):
    def __init__(self, optimizer: Optimizer, step_size: int, gamma: float = 0.1) -> None:
        super().__init__(optimizer, schedules.Step, step_size=step_size, gamma=gamma)


class MultiStepLR(Scheduler):
    def __init__(self, optimizer: Optimizer, milestones: Iterable[int], gamma: float = 0.1) -> None:
        super().__init__(optimizer, schedules.MultiStep, milestones=list(milestones), gamma=gamma)


class ExponentialLR(Scheduler):
    def __init__(self, optimizer: Optimizer, gamma: float) -> None:
        super().__init__(optimizer, schedules.Exponential, gamma=gamma)


class CosineAnnealingLR(Scheduler):
    def __init__(self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0) -> None:
        super().__init__(optimizer, schedules.Cosine, T_max=T_max, eta_min=eta_min)


class CosineAnnealingWarmRestarts(Scheduler):
    def __init__(self, optimizer: Optimizer, T_0: int, T_mult: int = 1, eta_min: float = 0.0) -> None:
        super().__init__(optimizer, schedules.CosineRestarts, T_0=T_0, T_mult=T_mult, eta_min=eta_min)


class LinearLR(Scheduler):
    def __init__(
        self, optimizer: Optimizer, start_factor: float = 1 / 3, end_factor: float = 1.0, total_iters: int = 5
    ) -> None:
        factors = {"start_factor": start_factor, "end_factor": end_factor}
        super().__init__(optimizer, schedules.Linear, **factors, total_iters=total_iters)


class PolynomialLR(Scheduler):
    def __init__(self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0) -> None:
        super().__init__(optimizer, schedules.Polynomial, total_iters=total_iters, power=power)


class OneCycleLR(Scheduler):
    def __init__(self, optimizer: Optimizer, max_lr: float, total_steps: int, **options: Any) -> None:
        self._total_steps = total_steps
        super().__init__(optimizer, schedules.OneCycle, max_lr=max_lr, total_steps=total_steps, **options)

    def step(self) -> None:
        if self._tick >= self._total_steps:
            raise ValueError(f"the cycle has only {self._total_steps} steps; raise total_steps")
        super().step()


class ReduceLROnPlateau(Scheduler):
    _schedule: schedules.Plateau

    def __init__(
        self, optimizer: Optimizer, mode: str = "min", factor: float = 0.1, patience: int = 10, **options: Any
    ) -> None:
        super().__init__(optimizer, schedules.Plateau, mode=mode, factor=factor, patience=patience, **options)
        self._record = schedules.PlateauRecord()

    def step(self, metric: Any) -> None:  # type: ignore[override]
        self._record = self._schedule.observe(self._record, float(metric), self._schedule.mode or "min")
        self._move_to(self._record.reductions)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "record": dataclasses.asdict(self._record)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._record = schedules.PlateauRecord(**state["record"])
        super().load_state_dict(state)
