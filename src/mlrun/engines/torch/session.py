"""A portable or torch-tier Program and its State, open on torch."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from mlrun.data.source import Microbatch
from mlrun.engines.torch.accumulation import add_up_gradients, dense_gradient, divide_gradients, merged_buffers
from mlrun.engines.torch.arrays import load_weights, to_numpy, to_torch
from mlrun.engines.torch.callback_state import CallbackState
from mlrun.engines.torch.devices import autocast, fetch, snapshot, to_tensor, wait
from mlrun.engines.torch.fitting import fit_under_trainer
from mlrun.engines.torch.lowering import Tensors
from mlrun.engines.torch.networks import Network
from mlrun.engines.torch.packing import pack, unpack
from mlrun.engines.torch.queueing import steps_to_queue
from mlrun.engines.torch.ranks import RANKS, Ranks
from mlrun.engines.torch.torch_optimizer import TorchOptimization
from mlrun.engines.torch.trainer import make_callbacks
from mlrun.engines.torch.updating import FusedAdam, GraphUpdate
from mlrun.graph import Arrays, State, UpdateProgram
from mlrun.optim.update import EMA
from mlrun.training.driver import drive
from mlrun.training.engine import ENGINE_STATE, Outcome, Session, Step, Stepping
from mlrun.training.loop import ScoringInterrupted
from mlrun.training.loss_scale import LossScale
from mlrun.training.scores import is_target
from mlrun.training.step_loop import StepLoop
from mlrun.training.unused import MissedUpdates, without_missed

if TYPE_CHECKING:
    from mlrun.engines.torch.engine import TorchEngine

_TOTALS = ("objective", "divisor")


class TorchSession(Session):
    """Only training and `scored` involve other ranks; the rest can be called on one alone."""

    def __init__(
        self, engine: "TorchEngine", program: UpdateProgram, network: Network, state: State, device: torch.device
    ) -> None:
        self.engine, self.device, self._program = engine, device, program
        self.network = network
        self._update = GraphUpdate(program.update, device)
        self.steps_per_call = 1
        self._written = [name.removeprefix("written/") for name in program.update.inputs if name.startswith("written/")]
        self._scale = LossScale() if engine.precision == "16-mixed" else None
        self.callbacks = make_callbacks(engine)
        self.callback_state = CallbackState(self.callbacks, self.network.module, device)
        self._wants_predictions = True  # they can be far larger than all else that leaves the device
        self.load(state)
        self._fused = None if self.own and self.own.descends else FusedAdam.matching(program, state, self._trained)

    def fit(self, loop: Stepping) -> None:
        self._wants_predictions = not isinstance(loop, StepLoop) or bool(loop.feed.metrics or self.callbacks)
        try:
            if self.engine.needs_trainer or self.own:
                fit_under_trainer(self, loop)
            else:
                drive(loop, self, self.undone_if_interrupted)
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
        attributes = self.attributes()
        outputs = self._backward(batch, {})
        self._restore_attributes(attributes)
        grads = {name: snapshot(dense_gradient(parameter)) for name, parameter in self._trained.items()}
        return {name: snapshot(value) for name, value in outputs.items()}, grads

    def state(self) -> State:
        return self.state_with([self.attributes()])

    def state_with(self, attributes: Sequence[Any], callback_states: Sequence[Any] = ()) -> State:
        """Both have an item for each rank."""
        kept = {
            "loss_scale": self._scale and dataclasses.asdict(self._scale),
            "own": self.own and self.own.state_dict(),
            **self._user_state(),
            "attributes": list(attributes) if any(attributes) else None,
            "callback_states": list(callback_states) if any(callback_states) else None,
        }
        arrays = {name: to_numpy(tensor) for name, tensor in (self.network.tensors() | self._slots).items()}
        return arrays | self._missed.state() | pack({name: part for name, part in kept.items() if part})

    def load(self, state: State) -> None:
        program, kept = self._program, unpack(state)
        attributes = kept.get("attributes", [None])
        self._restore_attributes(attributes[RANKS.get().rank % len(attributes)])
        self._load_weights(state)
        tensors = self.network.tensors()
        self._slots = {}
        for name, array in without_missed(state).items():
            if not name.startswith(("model/", ENGINE_STATE)):
                slot, weight = to_torch(array).to(self.device), tensors[f"model/{name.split('/', 2)[2]}"]
                self._slots[name] = slot.to(weight.dtype) if weight.is_complex() else slot
        self._trained = {name: tensors[name] for name in program.trainable}
        self._missed = MissedUpdates(program.trainable, state)
        self.own = self._own_optimization()
        if self.own and "own" in kept:
            self.own.load_state_dict(kept["own"])
        self._scale = self._scale and LossScale(**kept.get("loss_scale", {}))
        self._load_user_state(kept)
        if states := kept.get("callback_states"):
            self.callback_state.load(states[RANKS.get().rank % len(states)])

    @contextlib.contextmanager
    def undone_if_interrupted(self) -> Iterator[None]:
        attributes, before = self.attributes(), pack(self._user_state())
        try:
            yield
        except ScoringInterrupted:
            self._restore_attributes(attributes)
            self._load_user_state(unpack(before))
            raise

    def attributes(self) -> Any:
        """What the model has changed in its plain attributes, on this rank. A Graph has none."""

    def _restore_attributes(self, changes: Any) -> None:
        """Undoes `attributes`."""

    def _load_weights(self, state: State) -> None:
        load_weights(self.network.tensors(), state, getattr(torch, self._program.dtype))

    def _own_optimization(self) -> TorchOptimization | None:
        """A torch optimizer or scheduler of the user's, if there is one."""

    def _used(self) -> list[bool]:
        """Which parameters this step's gradients have reached. A Graph's are the same in every step."""
        return [True] * len(self._trained)

    def _user_state(self) -> dict[str, Any]:
        return {
            "callbacks": {each.state_key: saved for each in self.callbacks if (saved := each.state_dict())},
            "extra": {path: module.get_extra_state() for path, module in self._with_extra_state()},
        }

    def _load_user_state(self, kept: dict[str, Any]) -> None:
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
            used = self._used()
            reports = self._apply(step, inputs | given, used)
            if self._scale is not None:
                if reports["finite"].any():  # which waits for the device
                    self._scale.succeed()
                elif self._scale.back_off():
                    continue
            if not (self.own and self.own.descends):
                self._missed.record(used)
            return outputs, reports

    def _accumulate(self, batches: Sequence[Microbatch], ranks: Ranks) -> tuple[list[Arrays], Tensors]:
        """Every microbatch's outputs, and the update's inputs. The whole batch's gradients are left in `.grad`."""
        self._forget_gradients()
        scale, whole = self._scale.scale if self._scale else None, len(batches) == ranks.size == 1
        reported, written, totals = [], list[Tensors](), list[Tensors]()
        for batch in batches[ranks.rank :: ranks.size]:
            carried = {name: written[-1][name] for name in self._program.carried} if written else {}
            outputs = self._backward(batch, carried, scale, divide=whole)
            # Copies, since one may be a view of a weight that the update overwrites.
            written.append({name: outputs.pop(name).detach().clone() for name in self._written})
            reported.append(self._reported(batch, outputs))
            totals.append({name: outputs[name].detach() for name in _TOTALS if name in outputs})
        if ranks.size > 1:
            wait(self.device)
            by_rank = ranks.gather(reported)
            reported = [by_rank[index % ranks.size][index // ranks.size] for index in range(len(batches))]
            totals = [
                {name: to_tensor(each[name], self.device) for name in _TOTALS if name in each} for each in reported
            ]
        total = {name: sum((each[name] for each in totals[1:]), first) for name, first in totals[0].items()}
        parameters = list(self._trained.values())
        add_up_gradients(parameters, ranks)
        if "divisor" in total and not whole:
            divide_gradients(parameters, _nonzero(total["divisor"]) * (scale or 1))
        elif scale:
            divide_gradients(parameters, torch.tensor(scale))
        tensors = self.network.tensors()
        before = {name: tensors[name] for name in self._written}
        merged = merged_buffers(before, written, self._program.carried, len(batches), ranks)
        return reported, {"objective": total["objective"], **{f"written/{name}": each for name, each in merged.items()}}

    def _apply(self, step: Step, inputs: Tensors, used: Sequence[bool]) -> Tensors:
        weights = self.network.tensors()
        inputs |= {f"grad/{name}": dense_gradient(parameter) for name, parameter in self._trained.items()}
        with torch.no_grad():
            if self.own and self.own.descends:
                return self.own.descend(weights | self._slots, inputs)
            if self._fused:
                hypers = self._missed.hyperparameters(step, used)
                return self._fused.apply(weights, self._slots, inputs, hypers, bool(step.hyper.get("active", True)))
            return self._apply_graph(step, weights, inputs, used)

    def _apply_graph(self, step: Step, weights: Tensors, inputs: Tensors, used: Sequence[bool]) -> Tensors:
        return self._update.apply(weights, self._slots, inputs)

    def _backward(
        self, batch: Microbatch, carried: Tensors, scale: float | None = None, divide: bool = False
    ) -> Tensors:
        with torch.enable_grad():
            with autocast(self.engine, self.device):
                outputs = self.network.run("train", batch, carried)
            objective = outputs["objective"]
            if objective.requires_grad:
                if divide and "divisor" in outputs:
                    objective = objective / _nonzero(outputs["divisor"])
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
        return self._fetched(outputs) | {name: array for name, array in shared.items() if is_target(name)}

    def _fetched(self, outputs: Tensors) -> Arrays:
        wanted = self._wants_predictions
        return {name: fetch(value) for name, value in outputs.items() if wanted or not name.startswith("prediction")}

    def _forget_gradients(self) -> None:
        for parameter in self._trained.values():
            parameter.grad = None

    def _with_extra_state(self) -> list[tuple[str, torch.nn.Module]]:
        modules = self.network.module.named_modules()
        return [
            (path, each) for path, each in modules if type(each).get_extra_state is not torch.nn.Module.get_extra_state
        ]


def _nonzero(divisor: torch.Tensor) -> torch.Tensor:
    """A batch whose every target is ignored has no gradient to divide."""
    return torch.where(divisor > 0, divisor, 1)
