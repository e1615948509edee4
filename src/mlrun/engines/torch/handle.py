"""A portable or torch-tier Program and its State, open on torch."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from mlrun.data.source import Microbatch
from mlrun.engines.torch.devices import autocast, fetch, snapshot, to_tensor, wait
from mlrun.engines.torch.fitting import fit_under_trainer
from mlrun.engines.torch.lowering import Tensors
from mlrun.engines.torch.networks import GraphNetwork, Network
from mlrun.engines.torch.own_optimizer import OwnOptimization
from mlrun.engines.torch.pace import steps_to_queue
from mlrun.engines.torch.packing import pack, unpack
from mlrun.engines.torch.ranks import RANKS, Ranks
from mlrun.engines.torch.trainer import make_callbacks
from mlrun.engines.torch.updating import FusedAdam, GraphUpdate, mean_buffers
from mlrun.graph import Arrays, Program, State
from mlrun.optim.update import EMA
from mlrun.training.driver import drive
from mlrun.training.engine import ENGINE_STATE, Course, Handle, Outcome, Step
from mlrun.training.loop import Loop
from mlrun.training.loss_scale import LossScale

if TYPE_CHECKING:
    from mlrun.engines.torch.engine import TorchEngine


class TorchHandle(Handle):
    """Only training and `scored` involve other ranks; the rest can be called on one alone."""

    def __init__(self, engine: "TorchEngine", program: Program, state: State, device: torch.device) -> None:
        self.engine, self.device, self._program = engine, device, program
        self.network: Network = program.opaque or GraphNetwork(program, state, device, engine.compile)
        if program.opaque:
            program.opaque.place(device, engine.compile)
        self._update = GraphUpdate(program, device)
        self.steps_per_call = 1
        self._written = [name.removeprefix("written/") for name in program.update.inputs if name.startswith("written/")]
        self._scale = LossScale() if engine.precision == "16-mixed" else None
        self.callbacks = make_callbacks(engine)
        self._wants_predictions = True  # they can be far larger than all else that leaves the device
        self.load(state)
        self._fused = None if self.own and self.own.descends else FusedAdam.matching(program, state, self._trained)

    def fit(self, loop: Course) -> None:
        self._wants_predictions = not isinstance(loop, Loop) or bool(loop.recipe.metrics or self.callbacks)
        try:
            if self.engine.needs_trainer or self.own:
                fit_under_trainer(self, loop)
            else:
                drive(loop, self)
        finally:
            self._wants_predictions = True

    def train(self, steps: Sequence[Step], before_update: Callable[[], None] | None = None) -> list[Outcome]:
        """Queues all the steps and then waits once. Those after a step that is not finite change nothing."""
        start, outcomes, going = time.perf_counter(), [], None
        for step, given in zip(steps, self._hyperparameters(steps), strict=True):
            if going is not None and given:
                given["active"] = given["active"] & going
            outputs, reports = self._step(step, given, before_update)
            outcomes.append(Outcome(outputs, {name: fetch(value) for name, value in reports.items()}))
            going = reports["finite"].any() if going is None else reports["finite"].any() & going
            if going.is_cpu and not going:
                break
        wait(self.device)
        if self.device.type != "cpu":
            self.steps_per_call = steps_to_queue(steps[0], outcomes[0], (time.perf_counter() - start) / len(outcomes))
        last = next((index for index, each in enumerate(outcomes) if not each.reports["finite"].any()), len(steps))
        return outcomes[: last + 1]

    def scored(self, batches: Iterable[Microbatch]) -> Iterator[tuple[Microbatch, Arrays]]:
        """Each microbatch with its eval outputs, which the ranks take turns to compute."""
        ranks, remaining = RANKS.get(), iter(batches)
        while turn := list(itertools.islice(remaining, ranks.size)):
            own = [self._reported(batch, self._evaluate(batch, "eval")) for batch in turn[ranks.rank :][:1]]
            wait(self.device)
            yield from zip(turn, itertools.chain(*ranks.gather(own)), strict=True)

    def forward_all(self, batches: Iterable[Microbatch], mode: str = "eval") -> Iterator[tuple[Microbatch, Arrays]]:
        remaining = iter(batches)
        while several := list(itertools.islice(remaining, self.steps_per_call)):
            outputs = [self._fetched(self._evaluate(batch, mode)) for batch in several]
            wait(self.device)
            yield from zip(several, outputs, strict=True)

    def forward(self, batch: Microbatch, mode: str = "eval") -> Arrays:
        return {name: snapshot(value) for name, value in self._evaluate(batch, mode).items()}

    def gradients(self, batch: Microbatch) -> tuple[Arrays, Arrays]:
        self._forget_gradients()
        outputs = self._backward(batch)
        grads = {name: snapshot(grad) for name, grad in zip(self._program.trainable, self._gradients(), strict=True)}
        return {name: snapshot(value) for name, value in outputs.items()}, grads

    def state(self) -> State:
        kept = {
            "loss_scale": self._scale and dataclasses.asdict(self._scale),
            "own": self.own and self.own.state_dict(),
            "callbacks": {each.state_key: saved for each in self.callbacks if (saved := each.state_dict())},
            "extra": {path: module.get_extra_state() for path, module in self._with_extra_state()},
        }
        arrays = {name: snapshot(tensor) for name, tensor in (self.network.tensors() | self._slots).items()}
        return arrays | pack({name: part for name, part in kept.items() if part})

    def load(self, state: State) -> None:
        tensors, kept = self.network.tensors(), unpack(state)
        with torch.no_grad():
            for name, tensor in tensors.items():
                tensor.copy_(torch.tensor(state[name]))
        self._slots = {
            name: torch.tensor(array, device=self.device).contiguous()
            for name, array in state.items()
            if not name.startswith(("model/", ENGINE_STATE))
        }
        self._trained = {name: tensors[name] for name in self._program.trainable}
        parts = self._program.opaque and self._program.opaque.own
        self.own = OwnOptimization(parts, self._trained) if parts and (parts.optimizer or parts.scheduler) else None
        if self.own and "own" in kept:
            self.own.load_state_dict(kept["own"])
        self._scale = self._scale and LossScale(**kept.get("loss_scale", {}))
        for callback in self.callbacks:
            if saved := kept.get("callbacks", {}).get(callback.state_key):
                callback.load_state_dict(saved)
        for path, module in self._with_extra_state():
            if path in kept.get("extra", {}):
                module.set_extra_state(kept["extra"][path])

    def _hyperparameters(self, steps: Sequence[Step]) -> list[Tensors]:
        """The fused kernel takes plain numbers instead."""
        return [{} for _ in steps] if self._fused else self._update.hyperparameters(steps)

    def _step(
        self, step: Step, given: Tensors, before_update: Callable[[], None] | None
    ) -> tuple[list[Arrays], Tensors]:
        while True:
            outputs, inputs = self._accumulate(step.microbatches, RANKS.get())
            if before_update:
                before_update()
            reports = self._apply(step, inputs | given)
            if self._scale is None:
                return outputs, reports
            if reports["finite"].any():  # which waits for the device
                self._scale.succeed()
            elif self._scale.back_off():
                continue
            return outputs, reports

    def _accumulate(self, batches: Sequence[Microbatch], ranks: Ranks) -> tuple[list[Arrays], Tensors]:
        """Every microbatch's outputs, and the update's inputs. The whole batch's gradients are left in `.grad`."""
        self._forget_gradients()
        scale = self._scale.scale if self._scale else None
        reported, written, objectives = [], [], []
        for batch in batches[ranks.rank :: ranks.size]:
            outputs = self._backward(batch, scale)
            # Copies, since one may be a view of a weight that the update overwrites.
            written.append({name: outputs.pop(name).detach().clone() for name in self._written})
            reported.append(self._reported(batch, outputs))
            objectives.append(outputs["objective"].detach())
        if ranks.size == 1:
            objective = sum(objectives[1:], objectives[0])
        else:
            wait(self.device)
            by_rank = ranks.gather(reported)
            reported = [by_rank[index % ranks.size][index // ranks.size] for index in range(len(batches))]
            objective = to_tensor(np.asarray(sum(each["objective"] for each in reported)), self.device)
        for parameter, grad in zip(self._trained.values(), ranks.add_up(self._gradients()), strict=True):
            parameter.grad = grad / scale if scale else grad
        before = self.network.tensors()
        means = mean_buffers({name: before[name] for name in self._written}, written, len(batches), ranks)
        return reported, {"objective": objective, **{f"written/{name}": mean for name, mean in means.items()}}

    def _apply(self, step: Step, inputs: Tensors) -> Tensors:
        weights = self.network.tensors()
        inputs |= {f"grad/{name}": grad for name, grad in zip(self._trained, self._gradients(), strict=True)}
        with torch.no_grad():
            if self._fused:
                return self._fused.apply(weights, self._slots, inputs, step.hyper)
            if self.own and self.own.descends:
                return self.own.descend(weights | self._slots, inputs)
            return self._update.apply(weights, self._slots, inputs)

    def _backward(self, batch: Microbatch, scale: float | None = None) -> Tensors:
        with torch.enable_grad():
            with autocast(self.engine, self.device):
                outputs = self.network.run("train", batch, {})
            objective = outputs["objective"]
            if objective.requires_grad:
                # A stack has an objective for each trial, and no weight affects another trial's.
                total = objective.sum() if objective.ndim else objective
                (total * scale if scale else total).backward()
        return outputs

    def _evaluate(self, batch: Microbatch, mode: str) -> Tensors:
        averaged = {
            f"model/{name.removeprefix(EMA)}": each for name, each in self._slots.items() if name.startswith(EMA)
        }
        with torch.no_grad(), autocast(self.engine, self.device):
            return self.network.run(mode, batch, averaged)

    def _reported(self, batch: Microbatch, outputs: Tensors) -> Arrays:
        """What the Loop reads. The targets go along, since other ranks have not read this microbatch."""
        shared = batch.arrays if self._wants_predictions and RANKS.get().size > 1 else {}
        return self._fetched(outputs) | {name: array for name, array in shared.items() if name.partition("/")[0] == "y"}

    def _fetched(self, outputs: Tensors) -> Arrays:
        wanted = self._wants_predictions
        return {name: fetch(value) for name, value in outputs.items() if wanted or not name.startswith("prediction")}

    def _gradients(self) -> list[torch.Tensor]:
        return [
            torch.zeros_like(each) if each.grad is None else each.grad.to_dense() for each in self._trained.values()
        ]

    def _forget_gradients(self) -> None:
        for parameter in self._trained.values():
            parameter.grad = None

    def _with_extra_state(self) -> list[tuple[str, torch.nn.Module]]:
        modules = self.network.module.named_modules()
        return [
            (path, each) for path, each in modules if type(each).get_extra_state is not torch.nn.Module.get_extra_state
        ]
