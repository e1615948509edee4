"""An optimizer or a scheduler that is a torch class, in the place of mlrun's."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from mlrun.engines.torch.lowering import Tensors
from mlrun.optim.update import EMA, Update


@dataclass(frozen=True)
class TorchOptimizerSpec:
    optimizer: Callable[..., Optimizer] | None = None  # given the parameters
    scheduler: Callable[..., Any] | None = None  # given the optimizer
    interval: str = "epoch"  # step, epoch or validation
    plateau_mode: str | None = None
    update: Update | None = None  # for its clipping, norms and averaging


def rate_holder(lr: float) -> Optimizer:
    """Stands in for mlrun's optimizer, so that a torch scheduler has a rate to set."""
    return _RateHolder([torch.zeros(())], {"lr": lr, "momentum": 0.0})


class _RateHolder(Optimizer):
    def step(self, closure: Any = None) -> Any:
        pass


class TorchOptimization:
    def __init__(self, parts: TorchOptimizerSpec, parameters: Tensors) -> None:
        assert parts.update is not None
        self._parts, self._update = parts, parts.update
        self.descends = parts.optimizer is not None
        self.optimizer = (
            parts.optimizer(list(parameters.values())) if parts.optimizer else rate_holder(self._update.rule.lr)
        )
        self._rates = [float(group["lr"]) for group in self.optimizer.param_groups]
        self._scheduler = parts.scheduler(self.optimizer) if parts.scheduler else None

    def rate(self, scheduled: float) -> float:
        """The rate of the next update, given that of mlrun's schedule."""
        if self._scheduler is None:
            for group, initial in zip(self.optimizer.param_groups, self._rates, strict=True):
                group["lr"] = scheduled * (initial / self._rates[0] if self._rates[0] else 1)
        return float(self.optimizer.param_groups[0]["lr"])

    def tick(self, interval: str, monitored: float | None = None) -> None:
        if self._scheduler is not None and interval == self._parts.interval:
            if not self.descends:
                self.optimizer.step()  # or the scheduler warns that it was called first
            self._scheduler.step(*[monitored] * isinstance(self._scheduler, ReduceLROnPlateau))

    def descend(self, state: Tensors, inputs: Mapping[str, Tensor]) -> Tensors:
        """As the update Graph, but by each parameter's `.grad`, and in place. Returns the reports."""
        update = self._update
        parameters = [state[f"model/{path}"] for path in update.trained]
        grads = [inputs[f"grad/model/{path}"] for path in update.trained]
        total = torch.nn.utils.get_total_norm(grads)
        reports = {"finite": total.isfinite() & inputs["objective"].isfinite()}
        if update.grad_norm:
            norms = torch.stack([torch.linalg.vector_norm(grad, update.grad_norm) for grad in grads])
            reports["grad_norm"] = torch.linalg.vector_norm(norms, update.grad_norm)
            reports |= {f"grad_norm/{path}": norm for path, norm in zip(update.trained, norms, strict=True)}
        if not reports["finite"]:
            return reports
        if update.clip_norm:
            torch.nn.utils.clip_grads_with_norm_(parameters, update.clip_norm, total)
        if update.clip_value:
            torch.nn.utils.clip_grad_value_(parameters, update.clip_value)
        self.optimizer.step()
        for path in update.written:
            state[f"model/{path}"].copy_(inputs[f"written/model/{path}"])
        for name in state:
            if name.startswith(EMA):
                weight = state[f"model/{name.removeprefix(EMA)}"].to(state[name].dtype)
                state[name].lerp_(weight, inputs["hyper/ema_intake"].to(weight.dtype))
        return reports

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self.optimizer.state_dict(), "scheduler": self._scheduler and self._scheduler.state_dict()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.optimizer.load_state_dict(saved["optimizer"])
        if self._scheduler is not None:
            self._scheduler.load_state_dict(saved["scheduler"])
