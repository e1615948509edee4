"""The forward and backward passes of a step: one for each microbatch, with their gradients added up."""

from collections.abc import Sequence

import torch

from mlrun.data.source import Microbatch
from mlrun.engines.torch.buffers import merged_buffers
from mlrun.engines.torch.data_parallel import DataParallel
from mlrun.engines.torch.devices import autocast, fetch, to_tensor, wait
from mlrun.engines.torch.lowering import Tensors
from mlrun.engines.torch.networks import Network
from mlrun.engines.torch.ranks import RANKS
from mlrun.engines.torch.settings import TorchSettings
from mlrun.graph import Arrays, UpdateProgram

_TOTALS = ("objective", "divisor")


class GradientAccumulator:
    def __init__(self, engine: TorchSettings, program: UpdateProgram, network: Network, device: torch.device) -> None:
        self._engine, self._program, self._network, self._device = engine, program, network, device
        self._written = [name.removeprefix("written/") for name in program.update.inputs if name.startswith("written/")]
        self.parallel: DataParallel | None = None  # during a fit on several ranks
        self.wants_predictions = True  # they can be far larger than all else that leaves the device

    @torch.enable_grad()
    def accumulate(self, batches: Sequence[Microbatch], scale: float | None) -> tuple[list[Arrays], Tensors]:
        """Every microbatch's outputs, and the update's inputs. The whole batch's gradients are left in `.grad`."""
        ranks, parameters = RANKS.get(), self.zero_grad()
        own, whole = batches[ranks.rank :: ranks.size], len(batches) == ranks.size == 1
        reported, written, totals = [], list[Tensors](), list[Tensors]()
        for index, batch in enumerate(own, 1):
            carried = {name: written[-1][name] for name in self._program.carried} if written else {}
            outputs, loss = self.forward(batch, carried, scale, divide=whole)
            if self.parallel and index == len(own):
                self.parallel.last_backward(loss)
            elif loss is not None:
                loss.backward()
            # Copies, since one may be a view of a weight that the update overwrites.
            written.append({name: outputs.pop(name).detach().clone() for name in self._written})
            reported.append(self.fetched(outputs))
            totals.append({name: outputs[name].detach() for name in _TOTALS if name in outputs})
        if self.parallel:
            if not own:
                self.parallel.last_backward(None)
            wait(self._device)
            reported = self.parallel.exchange(batches, reported)
            totals = [
                {name: to_tensor(each[name], self._device) for name in _TOTALS if name in each} for each in reported
            ]
        total = {name: sum((each[name] for each in totals[1:]), first) for name, first in totals[0].items()}
        if "divisor" in total and not whole:
            _divide_gradients(parameters, _nonzero(total["divisor"]) * (scale or 1))
        elif scale:
            _divide_gradients(parameters, torch.tensor(scale))
        tensors = self._network.tensors()
        before = {name: tensors[name] for name in self._written}
        merged = merged_buffers(before, written, self._program.carried, len(batches), ranks)
        return reported, {"objective": total["objective"], **{f"written/{name}": each for name, each in merged.items()}}

    @torch.enable_grad()
    def forward(
        self, batch: Microbatch, carried: Tensors, scale: float | None = None, divide: bool = False
    ) -> tuple[Tensors, torch.Tensor | None]:
        """A microbatch's outputs, and the number to differentiate, if it has a gradient."""
        with autocast(self._engine, self._device):
            outputs = self._network.run("train", batch, carried)
        objective = outputs["objective"]
        if not objective.requires_grad:
            return outputs, None
        if divide and "divisor" in outputs:
            objective = objective / _nonzero(outputs["divisor"])
        # A stack has an objective for each trial, and no weight affects another trial's.
        total = objective.sum() if objective.ndim else objective
        return outputs, total * scale if scale else total

    def fetched(self, outputs: Tensors) -> Arrays:
        wanted = self.wants_predictions
        return {name: fetch(value) for name, value in outputs.items() if wanted or not name.startswith("prediction")}

    def zero_grad(self) -> list[torch.Tensor]:
        """Returns the trained parameters."""
        tensors = self._network.tensors()
        parameters = [tensors[name] for name in self._program.trainable]
        for parameter in parameters:
            parameter.grad = None
        return parameters


def _divide_gradients(parameters: Sequence[torch.Tensor], divisor: torch.Tensor) -> None:
    """A stack has a divisor for each trial."""
    for parameter in parameters:
        if parameter.grad is not None:
            by_trial = divisor.reshape(-1, *[1] * (parameter.ndim - 1)) if divisor.ndim else divisor
            parameter.grad = parameter.grad / by_trial


def _nonzero(divisor: torch.Tensor) -> torch.Tensor:
    """A batch whose every target is ignored has no gradient to divide."""
    return torch.where(divisor > 0, divisor, 1)
