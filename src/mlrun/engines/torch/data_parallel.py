"""Training on several ranks that each hold the whole model: DDP sums the gradients while backward runs."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from mlrun.engines.torch.backward_graph import nodes_of
from mlrun.engines.torch.ranks import Ranks


class DataParallel:
    def __init__(self, ranks: Ranks, parameters: Sequence[torch.Tensor]) -> None:
        self._ranks, self._parameters = ranks, parameters
        self._was_sparse: set[torch.Tensor] = set()
        self._hooks = [each.register_post_accumulate_grad_hook(self._densify) for each in parameters]
        # Looking for unused parameters also keeps DDP from regrouping its buckets after a process's first step, so
        # that sums round alike after a resume. All ranks have loaded the same weights.
        self._ddp = DistributedDataParallel(_Anchored(parameters), find_unused_parameters=True, init_sync=False)
        self._ddp.register_comm_hook(None, _sum_bucket)

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._ddp._remove_autograd_hooks()

    def last_backward(self, loss: torch.Tensor | None) -> None:
        """Ends a step's backward passes. `.grad` is then the sum over all ranks, or None if none used the parameter.

        `loss` is None on a rank that has no microbatch in this step, or none with a gradient.
        """
        if loss is not None and _may_reenter(loss, len(self._parameters)):
            loss.backward()
            loss = None
        self._ddp(loss).backward()
        sparse = self._ranks.decide([], [each in self._was_sparse for each in self._parameters])
        self._was_sparse.clear()
        for parameter, was_sparse in zip(self._parameters, sparse, strict=True):
            if was_sparse and parameter.grad is not None:
                parameter.grad = parameter.grad.to_sparse(1)

    def _densify(self, parameter: torch.Tensor) -> None:
        """DDP takes a sparse gradient only from an Embedding that every rank uses in every step."""
        if parameter.grad is not None and parameter.grad.is_sparse:
            self._was_sparse.add(parameter)
            parameter.grad = parameter.grad.to_dense()


class _Anchored(torch.nn.Module):
    """What DDP wraps: the parameters, and one more that every loss reaches, so that every rank joins the reduction.

    DDP reduces only a backward pass that starts from its output, and this is given only a step's last loss.
    """

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self.trained = torch.nn.ParameterList(parameters)
        self.anchor = torch.nn.Parameter(parameters[0].real.new_zeros(()))
        self.unused = torch.nn.Parameter(parameters[0].real.new_zeros(()))  # or DDP prints advice not to look for any

    def forward(self, loss: torch.Tensor | None) -> torch.Tensor:
        self.anchor.grad = None
        return self.anchor + (0 if loss is None else loss)


def _sum_bucket(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    """DDP would average, but each loss is weighted for the whole batch already."""
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])


def _may_reenter(loss: torch.Tensor, parameter_count: int) -> bool:
    """Whether backward may start another within it, as reentrant checkpointing and reversible layers do.

    DDP cannot see the parameters that such a pass reaches, so it must reduce after it.
    """
    nodes = list(nodes_of(loss))
    custom = [type(node).__name__ for node in nodes if isinstance(node, torch.autograd.function.BackwardCFunction)]
    hides_parameters = sum(hasattr(node, "variable") for node in nodes) < parameter_count
    return any(hides_parameters or "Checkpoint" in name for name in custom)
