"""The forward and backward passes of a step: one for each microbatch, with their gradients added up."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch

from mlrun.data.source import Microbatch
from mlrun.engines.torch.buffers import merged_buffers
from mlrun.engines.torch.data_parallel import DataParallel
from mlrun.engines.torch.device_metrics import reduce_predictions
from mlrun.engines.torch.devices import autocast, fetch, to_tensor, wait
from mlrun.engines.torch.lowering import Tensors
from mlrun.engines.torch.model_state import ModelState
from mlrun.engines.torch.ranks import RANKS
from mlrun.engines.torch.shard_group import local
from mlrun.graph import Arrays, UpdateProgram
from mlrun.training.feed import Feed
from mlrun.training.scores import Summary

if TYPE_CHECKING:
    from mlrun.engines.torch.sharding import Sharding

_TOTALS = ("objective", "divisor")


class GradientAccumulator:
    """Microbatch i of a step, or of a scored split, belongs to rank i modulo the number of ranks."""

    def __init__(self, model: ModelState, program: UpdateProgram) -> None:
        self._model, self._program, self._network, self._device = model, program, model.network, model.device
        self._written = [name.removeprefix("written/") for name in program.update.inputs if name.startswith("written/")]
        # These three are set during a fit. On several ranks, one of the last two sums the gradients.
        self.feed: Feed | None = None
        self.parallel: DataParallel | None = None
        self.sharding: Sharding | None = None

    @property
    def together(self) -> bool:
        return bool(self.parallel or self.sharding)

    @torch.enable_grad()
    def accumulate(self, batches: Sequence[Microbatch], scale: float | None) -> tuple[list[Arrays], Tensors]:
        """Every microbatch's outputs, and the update's inputs. The whole batch's gradients are left in `.grad`."""
        ranks, parameters = RANKS.get(), self.zero_grad()
        own, whole = batches[ranks.rank :: ranks.size], len(batches) == ranks.size == 1
        reported, written, totals = [], list[Tensors](), list[Tensors]()
        spare = self._spare(batches)
        for index, batch in enumerate(own, 1):
            carried = {name: written[-1][name] for name in self._program.carried} if written else {}
            outputs, loss = self.forward(batch, carried, scale, divide=whole)
            # Copies, since one may be a view of a weight that the update overwrites.
            written.append({name: outputs.pop(name).detach().clone() for name in self._written})
            reported.append(self.fetched(batch, outputs))
            totals.append({name: outputs[name].detach() for name in _TOTALS if name in outputs})
            del outputs  # the backward pass may not need the logits
            if self.sharding:
                self.sharding.backward(loss)
            elif self.parallel and index == len(own):
                self.parallel.last_backward(loss)
            elif loss is not None:
                loss.backward()
        if self.sharding:
            if spare:
                with self._model.attributes_kept():
                    self.run("train", spare, {})
                    self.sharding.backward(None)
            self.sharding.end_step()
        elif self.parallel and not own:
            self.parallel.last_backward(None)
        if self.together:
            wait(self._device)
            reported = self.exchange(batches, reported)
            totals = [
                {name: to_tensor(each[name], self._device) for name in _TOTALS if name in each} for each in reported
            ]
        total = {name: sum((each[name] for each in totals[1:]), first) for name, first in totals[0].items()}
        if "divisor" in total and not whole:
            _divide_gradients(parameters, _nonzero(total["divisor"]) * (scale or 1))
        elif scale:
            _divide_gradients(parameters, torch.full((), scale, device=self._device))
        tensors = self._network.tensors() if self._written else {}
        before = {name: tensors[name] for name in self._written}
        merged = merged_buffers(before, written, self._program.carried, len(batches), ranks)
        return reported, {"objective": total["objective"], **{f"written/{name}": each for name, each in merged.items()}}

    def forward(
        self, batch: Microbatch, carried: Tensors, scale: float | None = None, divide: bool = False
    ) -> tuple[Tensors, torch.Tensor | None]:
        """A microbatch's outputs, and the number to differentiate, if it has a gradient."""
        outputs = self.run("train", batch, carried)
        objective = outputs["objective"]
        if not objective.requires_grad:
            return outputs, None
        if divide and "divisor" in outputs:
            objective = objective / _nonzero(outputs["divisor"])
        # A stack has an objective for each trial, and no weight affects another trial's.
        total = objective.sum() if objective.ndim else objective
        return outputs, total * scale if scale else total

    def run(self, mode: str, batch: Microbatch, instead: Tensors) -> Tensors:
        run = functools.partial(self._network.run, mode, batch, instead)
        with autocast(self._model.engine, self._device):
            return self.sharding.forward(run) if self.sharding else run()

    @torch.no_grad()
    def score(self, mode: str, batches: Sequence[Microbatch], own: Sequence[Microbatch]) -> list[Arrays]:
        """The outputs of this rank's `own` among the `batches`."""
        spare = self._spare(batches)
        with self.averaged_weights() as instead:
            outputs = [self.fetched(batch, self.run(mode, batch, instead)) for batch in own]
            if spare:
                with self._model.attributes_kept():
                    self.run(mode, spare, instead)
        return outputs

    @contextlib.contextmanager
    def averaged_weights(self) -> Iterator[Tensors]:
        """Gives the weights to score with. A shard is gathered from where it lies, so its average goes there."""
        averages, tensors = self._model.optimizer.averaged_weights(), self._network.tensors()
        shards = {name: local(tensors[name]) for name, each in averages.items() if local(each) is not each}
        trained = {name: each.clone() for name, each in shards.items()}
        for name, shard in shards.items():
            shard.copy_(local(averages.pop(name)))
        try:
            yield averages
        finally:
            for name, shard in shards.items():
                shard.copy_(trained[name])

    def fetched(self, batch: Microbatch, outputs: Tensors) -> Arrays:
        """Predictions can be far larger than all else that leaves the device, so a fit takes them only at need."""
        if self.feed and not self._model.callback_state.callbacks and not (self.feed.decode and self.feed.metrics):
            outputs = reduce_predictions(self.feed.metrics, batch, outputs)
        return {name: fetch(value) for name, value in outputs.items()}

    def exchange(self, batches: Sequence[Microbatch], own_outputs: Sequence[Arrays]) -> list[Arrays]:
        """A Summary of each microbatch, given the outputs of this rank's."""
        assert self.feed
        ranks, summarize = RANKS.get(), self.feed.accumulator().summarize
        own = [summarize(*scored) for scored in zip(batches[ranks.rank :: ranks.size], own_outputs, strict=True)]
        by_rank = ranks.gather_arrays(own)
        return [Summary(by_rank[index % ranks.size][index // ranks.size]) for index in range(len(batches))]

    def _spare(self, batches: Sequence[Microbatch]) -> Microbatch | None:
        """A microbatch to run in vain, if this rank has fewer than others, which still need its shards."""
        ranks = RANKS.get()
        if not self.sharding or not (busy := len(batches) % ranks.size):
            return None
        first = ranks.broadcast(batches[0] if ranks.rank == 0 else None)
        return first if ranks.rank >= busy else None

    def zero_grad(self) -> list[torch.Tensor]:
        """Returns the trained parameters."""
        tensors = self._network.tensors()
        parameters = [tensors[name] for name in self._program.trainable]
        for parameter in parameters:
            parameter.grad = None
        return parameters


def _divide_gradients(parameters: Sequence[torch.Tensor], divisor: torch.Tensor) -> None:
    """A stack has a divisor for each trial."""
    grads = [local(each.grad) for each in parameters if each.grad is not None]
    if divisor.ndim or any(each.is_sparse for each in grads):
        for grad in grads:
            grad.div_(divisor.reshape(-1, *[1] * (grad.ndim - 1)) if divisor.ndim else divisor)
    elif grads:
        torch._foreach_div_(grads, divisor)


def _nonzero(divisor: torch.Tensor) -> torch.Tensor:
    """A batch whose every target is ignored has no gradient to divide."""
    return torch.where(divisor > 0, divisor, 1)
