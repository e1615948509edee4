"""The Session of a portable or torch model on the torch engine: it takes the driver's steps, and scores batches."""

import contextlib
import functools
import itertools
import time
from collections.abc import Iterable, Iterator, Sequence

import torch

from mlrun.data.source import Microbatch
from mlrun.engines.torch.accumulation import GradientAccumulator
from mlrun.engines.torch.callback_hooks import calling_callbacks
from mlrun.engines.torch.data_parallel import DataParallel
from mlrun.engines.torch.devices import apply_trainer_switches, autocast, fetch, snapshot, wait
from mlrun.engines.torch.hooks import TorchHooks
from mlrun.engines.torch.lowering import Tensors
from mlrun.engines.torch.model_state import ModelState
from mlrun.engines.torch.optimizer import dense_gradient
from mlrun.engines.torch.queueing import steps_to_queue
from mlrun.engines.torch.ranks import RANKS
from mlrun.graph import Arrays
from mlrun.training.driver import drive
from mlrun.training.engine import Outcome, Session, Step, Stepping
from mlrun.training.step_loop import StepLoop


class TorchSession(ModelState, Session):
    """Only `fit` involves other ranks."""

    steps_per_call = 1
    _hooks: TorchHooks | None = None  # during a fit

    def fit(self, loop: Stepping) -> None:
        if not isinstance(loop, StepLoop):  # a stack of trials, which has no ranks, callbacks or torch scheduler
            drive(loop, self)
            return
        ranks, accumulator = RANKS.get(), self._accumulator
        if ranks.decide([loop.done])[0]:
            return
        with contextlib.ExitStack() as stack:
            stack.callback(self._end_fit)
            stack.enter_context(apply_trainer_switches(self.engine))
            self.steps_per_call = 1
            accumulator.wants_predictions = bool(loop.feed.metrics or self.callback_state.callbacks)
            if ranks.size > 1:
                parameters = list(self.optimizer.parameters.values())
                accumulator.parallel = DataParallel(ranks, parameters, loop.feed.accumulator().summarize)
            if self.engine.needs_trainer:
                self._hooks = stack.enter_context(calling_callbacks(self, loop))
            else:
                self._hooks = TorchHooks(self, loop)
            drive(loop, self, self._hooks)

    def train(self, steps: Sequence[Step]) -> list[Outcome]:
        """Queues all the steps and then waits once. Those after a step that is not finite change nothing."""
        start, outcomes, going = time.perf_counter(), [], None
        for step, given in zip(steps, self.optimizer.hyperparameters(steps), strict=True):
            if going is not None and given:
                given["active"] = given["active"] & going
            outputs, reports = self._step(step, given)
            outcomes.append(Outcome(outputs, {name: fetch(value) for name, value in reports.items()}))
            going = reports["finite"].any() if going is None else reports["finite"].any() & going
            if going.is_cpu and not going:
                break
        wait(self.device)
        if self.device.type != "cpu" and self._may_queue:
            self.steps_per_call = steps_to_queue(steps[0], outcomes[0], (time.perf_counter() - start) / len(outcomes))
        last = next((index for index, each in enumerate(outcomes) if not each.reports["finite"].any()), len(steps))
        return outcomes[: last + 1]

    def forward_all(self, batches: Iterable[Microbatch], mode: str = "eval") -> Iterator[tuple[Microbatch, Arrays]]:
        """During a fit on several ranks, they take turns at the microbatches, and each gets a Summary of all."""
        ranks, parallel, remaining = RANKS.get(), self._accumulator.parallel, iter(batches)
        while several := list(itertools.islice(remaining, ranks.size if parallel else self.steps_per_call)):
            own = several[ranks.rank :: ranks.size] if parallel else several
            outputs = [self._accumulator.fetched(self._evaluate(batch, mode)) for batch in own]
            wait(self.device)
            if self._hooks:
                self._hooks.after_scoring(own, outputs)
            yield from zip(several, parallel.exchange(several, outputs) if parallel else outputs, strict=True)

    def forward(self, batch: Microbatch, mode: str = "eval") -> Arrays:
        return {name: snapshot(value) for name, value in self._evaluate(batch, mode).items()}

    def gradients(self, batch: Microbatch) -> tuple[Arrays, Arrays]:
        self._accumulator.zero_grad()
        attributes = self._attributes()
        outputs, loss = self._accumulator.forward(batch, {})
        if loss is not None:
            loss.backward()
        self._restore_attributes(attributes)
        grads = {name: snapshot(dense_gradient(parameter)) for name, parameter in self.optimizer.parameters.items()}
        return {name: snapshot(value) for name, value in outputs.items()}, grads

    @functools.cached_property
    def _accumulator(self) -> GradientAccumulator:
        return GradientAccumulator(self.engine, self._program, self.network, self.device)

    @property
    def _may_queue(self) -> bool:
        """Ranks, callbacks and torch's schedulers all act between one step and the next."""
        return self.optimizer.queues and not self.engine.needs_trainer and not self._accumulator.parallel

    def _end_fit(self) -> None:
        if self._accumulator.parallel:
            self._accumulator.parallel.close()
        self._hooks, self._accumulator.parallel, self._accumulator.wants_predictions = None, None, True

    def _step(self, step: Step, given: Tensors) -> tuple[list[Arrays], Tensors]:
        while True:
            outputs, inputs = self._accumulator.accumulate(
                step.microbatches, self._scale.scale if self._scale else None
            )
            if self._hooks:
                self._hooks.after_backward()
            reports = self.optimizer.step(step, inputs | given)
            if self._scale is not None:
                if reports["finite"].any():  # which waits for the device
                    self._scale.succeed()
                elif self._scale.back_off():
                    continue
            self.optimizer.count_step()
            return outputs, reports

    def _evaluate(self, batch: Microbatch, mode: str) -> Tensors:
        with torch.no_grad(), autocast(self.engine, self.device):
            return self.network.run(mode, batch, self.optimizer.averaged_weights())
