"""`trainer.strategy` for the callbacks of a portable or torch model, through which they reach the other ranks."""

from typing import Any

import torch

from mlrun.engines.torch.ranks import RANKS

_REDUCTIONS: dict[str, Any] = {"mean": torch.mean, "sum": torch.sum, "min": torch.amin, "max": torch.amax}


def reduction_named(given: Any) -> str:
    """Lightning takes a name, a function such as `torch.sum`, or a `ReduceOp`."""
    name = str(getattr(given, "__name__", getattr(given, "name", given))).lower().replace("avg", "mean")
    if name not in _REDUCTIONS:
        raise ValueError(f"a callback's values cannot be reduced by {name}. Use mean, sum, min or max")
    return name


class OneRank:
    """A single-device strategy whose collectives work as DDP's do."""

    accelerator: Any
    root_device: torch.device
    alone = False  # in hooks that the other ranks may not run, where waiting for them would never end

    def setup_environment(self) -> None:
        ranks = RANKS.get()
        self.global_rank, self.local_rank, self.world_size = ranks.rank, ranks.local_rank, ranks.size
        self.accelerator.setup_device(self.root_device)

    @property
    def is_global_zero(self) -> bool:
        return RANKS.get().rank == 0

    def barrier(self, name: str | None = None) -> None:
        self._gathered(None)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return self._gathered(obj if RANKS.get().rank == src else None)[src]

    def all_gather(self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False) -> torch.Tensor:
        if RANKS.get().size == 1:
            return tensor
        return torch.stack(self._gathered(tensor.detach().cpu())).to(tensor.device)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if RANKS.get().size == 1 or not isinstance(tensor, torch.Tensor):
            return tensor
        name, each = reduction_named(reduce_op or "sum"), self.all_gather(tensor)
        return _REDUCTIONS[name](each.double() if name == "mean" and not each.is_floating_point() else each, dim=0)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return bool((min if all else max)(self._gathered(bool(decision))))

    def _gathered(self, value: Any) -> list[Any]:
        ranks = RANKS.get()
        if self.alone and ranks.size > 1:
            raise RuntimeError(
                "ranks take turns at validation batches, so they cannot wait for each other in a batch's hooks. "
                "Use self.log there, or move the call to on_validation_epoch_end"
            )
        return ranks.gather(value)
