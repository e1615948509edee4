"""An optimizer or a scheduler that is a torch class, in the place of mlrun's."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils._pytree import tree_map_only

from mlrun.engines.torch.arrays import live_entry
from mlrun.engines.torch.lowering import Tensors
from mlrun.engines.torch.networks import Network
from mlrun.engines.torch.optimizer import read_like
from mlrun.engines.torch.packing import Packed, unpack
from mlrun.engines.torch.shard_group import group_of, local
from mlrun.errors import RunError
from mlrun.graph import State, UpdateProgram
from mlrun.optim.update import EMA, Update
from mlrun.tasks.torch.combined import with_modes
from mlrun.tasks.torch.optimizer import ModuleOptimizer
from mlrun.training.engine import Step


@dataclass(frozen=True)
class TorchOptimizerSpec:
    optimizer: Callable[..., Optimizer] | None = None  # given the parameters
    scheduler: Callable[..., Any] | None = None  # given the optimizer
    interval: str = "epoch"  # step, epoch or validation
    plateau_mode: str | None = None


class RateHolder(Optimizer):
    """Stands in for mlrun's optimizer, so that a torch scheduler has a rate to set."""

    def __init__(self, lr: float) -> None:
        super().__init__([torch.zeros(())], {"lr": lr, "momentum": 0.0})

    def step(self, closure: Any = None) -> Any:
        pass


class TorchOptimizer(ModuleOptimizer):
    """The user's optimizer, scheduler or both. mlrun's own stands in for the one that they have not given."""

    queues = False

    def __init__(
        self, program: UpdateProgram, network: Network, state: State, plan: Update, spec: TorchOptimizerSpec
    ) -> None:
        super().__init__(program, network, state, plan)
        if spec.optimizer:
            self.torch_optimizer = spec.optimizer(list(self.parameters.values()))
        self._optimizer = self.torch_optimizer or RateHolder(plan.rule.lr)
        self._rates = [float(group["lr"]) for group in self._optimizer.param_groups]
        self._scheduler, self._interval = spec.scheduler(self._optimizer) if spec.scheduler else None, spec.interval
        self._saved = unpack(state, "own", read=False)
        self._modal, self._evaluation_is_stale = with_modes(self._optimizer), False
        for optimizer in self._modal:
            optimizer.train()

    def averaged_weights(self) -> Tensors:
        self._refresh_evaluation()
        return super().averaged_weights()

    def entries(self) -> State:
        self._refresh_evaluation()
        return super().entries()

    @torch.no_grad()
    def _refresh_evaluation(self) -> None:
        """Keeps the weights that the optimizer's eval() gives, for scoring and for the checkpoint."""
        if not self._evaluation_is_stale:
            return
        # train() undoes eval() only up to rounding, by which each validation and save would change the run.
        trained = [parameter.clone() for parameter in self.parameters.values()]
        for optimizer in self._modal:
            optimizer.eval()
        for name, parameter in self.parameters.items():
            self.slots[EMA + name.removeprefix("model/")].copy_(parameter)
        for optimizer in self._modal:
            optimizer.train()
        for parameter, exact in zip(self.parameters.values(), trained, strict=True):
            parameter.copy_(exact)
        self._evaluation_is_stale = False

    def restore(self) -> None:
        super().restore()
        if not self._saved:
            return
        saved, self._saved = self._saved, None
        parameters = [each for group in self._optimizer.param_groups for each in group["params"]]
        for index, parameter in enumerate(parameters):
            if index in (states := saved["optimizer"]["state"]):
                states[index] = _map_packed(functools.partial(_read_beside, parameter), states[index])
        saved = _map_packed(Packed.read, saved)
        self._optimizer.load_state_dict(saved["optimizer"])
        if self._scheduler is not None:
            self._scheduler.load_state_dict(saved["scheduler"])

    def scheduled(self, step: Step) -> Step:
        groups = self._optimizer.param_groups
        if self._scheduler is None:  # mlrun's schedule sets the rate, and the groups keep their proportions
            for group, initial in zip(groups, self._rates, strict=True):
                group["lr"] = step.hyper["hyper/lr"] * (initial / self._rates[0] if self._rates[0] else 1)
        return step._replace(hyper={**step.hyper, "hyper/lr": float(groups[0]["lr"])})

    def step_scheduler(self, interval: str, monitored: float | None = None) -> None:
        if self._scheduler is None or interval != self._interval:
            return
        if self.torch_optimizer is None:
            self._optimizer.step()  # or the scheduler warns that it was called first
        if isinstance(self._scheduler, ReduceLROnPlateau):
            self._scheduler.step(monitored)  # type: ignore[arg-type]
        else:
            self._scheduler.step()

    def _apply(self, step: Step, state: Tensors, inputs: Tensors) -> Tensors:
        """With the user's optimizer, does in torch calls what the update Graph does."""
        if self.torch_optimizer is None:
            return super()._apply(step, state, inputs)
        update, parameters = self._plan, list(self.parameters.values())
        grads = [inputs[f"grad/{name}"] for name in self.parameters]
        total = torch.linalg.vector_norm(_norms(parameters, grads, 2))
        reports = {"finite": total.isfinite() & inputs["objective"].isfinite()}
        if update.grad_norm:
            norms = _norms(parameters, grads, update.grad_norm)
            reports["grad_norm"] = torch.linalg.vector_norm(norms, update.grad_norm)
            reports |= {f"grad_norm/{path}": norm for path, norm in zip(update.trained, norms, strict=True)}
        if not reports["finite"]:
            return reports
        with _mixing_shards(parameters):
            if update.clip_norm:
                torch.nn.utils.clip_grads_with_norm_(parameters, update.clip_norm, total)
            if update.clip_value:
                torch.nn.utils.clip_grad_value_(parameters, update.clip_value)
            self._optimizer.step()
        self._evaluation_is_stale = bool(self._modal)
        for path in update.written:
            state[f"model/{path}"].copy_(inputs[f"written/model/{path}"])
        for name in state:
            if update.ema_decay and name.startswith(EMA):
                weight = state[f"model/{name.removeprefix(EMA)}"].to(state[name].dtype)
                state[name].lerp_(weight, step.hyper["hyper/ema_intake"])
        return reports

    def state_dict(self) -> dict[str, Any]:
        def packed(tensor: Any) -> Any:
            if local(tensor) is not tensor and not group_of(tensor):
                return tensor.full_tensor()
            has_rows = tensor.ndim and not tensor.is_sparse
            return Packed(live_entry(tensor, self.lock), tensor.dtype) if has_rows else tensor

        self.restore()
        saved = self._optimizer.state_dict()
        saved["state"] = tree_map_only(torch.Tensor, packed, saved["state"])
        return {"optimizer": saved, "scheduler": self._scheduler and self._scheduler.state_dict()}


def _map_packed(read: Callable[[Packed], torch.Tensor], tree: Any) -> Any:
    return tree_map_only(Packed, read, tree, is_leaf=lambda each: isinstance(each, Packed))


def _read_beside(parameter: torch.Tensor, packed: Packed) -> torch.Tensor:
    """A count of steps stays on the CPU, for torch to place."""
    return read_like(packed.entry, parameter, packed.dtype) if packed.entry.shape else packed.read()


def _norms(parameters: Sequence[torch.Tensor], grads: Sequence[torch.Tensor], p: float) -> torch.Tensor:
    """Of each whole gradient, given this rank's rows of it."""
    norms = torch.stack(torch._foreach_norm([each if each.numel() else each.new_zeros(1) for each in grads], p))
    sharded = [index for index, each in enumerate(parameters) if local(each) is not each]
    if sharded and (group := group_of(parameters[sharded[0]])):
        norms[sharded] = torch.linalg.vector_norm(group.gather_rows(norms[None, sharded], group.size), p, 0)
    return norms


@contextlib.contextmanager
def _mixing_shards(parameters: Sequence[torch.Tensor]) -> Iterator[None]:
    """Lets torch take sharded tensors together with those that every rank has whole."""
    if all(local(each) is each for each in parameters):
        yield
        return
    from torch.distributed.tensor.experimental import implicit_replication

    try:
        with implicit_replication():
            yield
    except RuntimeError as error:
        if "sharding" not in str(error).lower():
            raise
        raise RunError(
            "optimizer._target_ does something that torch cannot do on sharded tensors. Use one of mlrun's "
            "optimizers, which all can, such as optimizer=adafactor, or set engine.shard=false."
        ) from error
