"""The Session of a portable or torch model on the torch engine: it takes the driver's steps, and scores batches."""

import contextlib
import functools
import itertools
import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence

import torch

from mlrun.data.source import Microbatch
from mlrun.engines.torch.accumulation import GradientAccumulator
from mlrun.engines.torch.callback_hooks import calling_callbacks
from mlrun.engines.torch.data_parallel import DataParallel
from mlrun.engines.torch.devices import apply_trainer_switches, fetch, snapshot, wait
from mlrun.engines.torch.hooks import TorchHooks
from mlrun.engines.torch.lowering import Tensors
from mlrun.engines.torch.model_state import ModelState
from mlrun.engines.torch.optimizer import dense_gradient
from mlrun.engines.torch.ranks import RANKS
from mlrun.errors import SMALLER_STATE, RunError
from mlrun.graph import Arrays
from mlrun.training.driver import drive
from mlrun.training.engine import Outcome, Session, Step, Stepping
from mlrun.training.machine import memory_limit
from mlrun.training.step_loop import StepLoop

log = logging.getLogger(__name__)

# Of the steps that are queued on a GPU before their outcomes are waited for, which changes no number. A request to stop
# is seen only between calls, and a call's batches and outputs are all in memory at once.
MOST_STEPS, _MOST_SECONDS, _MOST_BYTES = 64, 0.2, 2**26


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
            self.steps_per_call, accumulator.feed = 1, loop.feed
            self._require_memory(ranks.size)
            if self.engine.shard and ranks.size > 1:
                self._shard()
            elif self.engine.shard:
                log.warning("engine.shard divides nothing here: this one process trains the whole model.")
            self._bring_to_device()
            self.optimizer.restore()
            if ranks.size > 1 and not accumulator.sharding:
                accumulator.parallel = DataParallel(ranks, list(self.optimizer.parameters.values()))
            if self.engine.needs_trainer:
                self._hooks = stack.enter_context(calling_callbacks(self, loop))
            else:
                self._hooks = TorchHooks(self, loop)
            drive(loop, self, self._hooks)

    def train(self, steps: Sequence[Step]) -> list[Outcome]:
        """Queues all the steps and then waits once. Those after a step that is not finite change nothing."""
        self._bring_to_device()
        start, outcomes, going, self.loaded = time.perf_counter(), [], None, None
        for step in steps:
            outputs, reports = self._step(step, going)
            outcomes.append(Outcome(outputs, {name: fetch(value) for name, value in reports.items()}))
            if len(outcomes) < len(steps):
                going = reports["finite"].any() if going is None else reports["finite"].any() & going
                if going.is_cpu and not going:
                    break
        wait(self.device)
        if self.device.type != "cpu" and self._may_queue:
            self.steps_per_call = steps_to_queue(steps[0], outcomes[0], (time.perf_counter() - start) / len(outcomes))
        last = next((index for index, each in enumerate(outcomes[:-1]) if not each.reports["finite"].any()), len(steps))
        return outcomes[: last + 1]

    def forward_all(self, batches: Iterable[Microbatch], mode: str = "eval") -> Iterator[tuple[Microbatch, Arrays]]:
        """During a fit on several ranks, they take turns at the microbatches, and each gets a Summary of all."""
        ranks, accumulator, remaining = RANKS.get(), self._accumulator, iter(batches)
        together = accumulator.together
        while several := list(itertools.islice(remaining, ranks.size if together else self.steps_per_call)):
            own = several[ranks.rank :: ranks.size] if together else several
            outputs = accumulator.score(mode, several, own)
            wait(self.device)
            if self._hooks:
                self._hooks.after_scoring(own, outputs)
            yield from zip(several, accumulator.exchange(several, outputs) if together else outputs, strict=True)

    @torch.no_grad()
    def forward(self, batch: Microbatch, mode: str = "eval") -> Arrays:
        outputs = self._accumulator.run(mode, batch, self.optimizer.averaged_weights())
        return {name: snapshot(value) for name, value in outputs.items()}

    @torch.enable_grad()
    def gradients(self, batch: Microbatch) -> tuple[Arrays, Arrays]:
        self._bring_to_device()
        self._accumulator.zero_grad()
        with self.attributes_kept():
            outputs, loss = self._accumulator.forward(batch, {})
            if loss is not None:
                loss.backward()
        grads = {name: snapshot(dense_gradient(parameter)) for name, parameter in self.optimizer.parameters.items()}
        return {name: snapshot(value) for name, value in outputs.items()}, grads

    @functools.cached_property
    def _accumulator(self) -> GradientAccumulator:
        return GradientAccumulator(self, self._program)

    @property
    def _may_queue(self) -> bool:
        """Ranks, callbacks and torch's schedulers all act between one step and the next."""
        return self.optimizer.queues and not self.engine.needs_trainer and not self._accumulator.together

    def _require_memory(self, ranks: int) -> None:
        """Refuses a State that cannot fit, before the system ends the process for it."""
        if self.loaded is None or self.device.type != "cpu":
            return
        entries = [*self.loaded.values(), *(self.loaded[name] for name in self._program.trainable)]  # and gradients
        copies = self.engine.devices / self.engine.shards if ranks > 1 else 1
        if (needed := copies * sum(each.nbytes for each in entries)) > (limit := memory_limit()):
            raise RunError(
                f"The model's weights, gradients and optimizer state take {needed / 1e9:.3g} GB on this machine, "
                f"which has {limit / 1e9:.3g} GB of memory. {SMALLER_STATE}"
            )

    def _shard(self) -> None:
        """Each rank takes its rows of the loaded State. After the fit, the Session needs another `load`."""
        from mlrun.engines.torch.sharding import Sharding

        assert self.loaded is not None
        self._accumulator.sharding = Sharding(self.network, RANKS.get(), self.engine.shards, self.device)
        self.load(self.loaded)

    def _bring_to_device(self) -> None:
        """For training on a model that was left on the host to be sharded."""
        if self.network.offloaded:
            assert self.loaded is not None
            self.network.offloaded = False
            self.network.place(self.device, self.engine)
            self.load(self.loaded)

    def _end_fit(self) -> None:
        accumulator = self._accumulator
        accumulator.zero_grad()
        if summing := accumulator.parallel or accumulator.sharding:
            summing.close()
        if accumulator.sharding:
            del self.optimizer  # with the shards, so that nothing is scored before whole weights are loaded
        self._hooks = accumulator.feed = accumulator.parallel = accumulator.sharding = None

    def _step(self, step: Step, going: torch.Tensor | None) -> tuple[list[Arrays], Tensors]:
        """Once training is not `going`, a step counts as not finite."""
        while True:
            scale = self._scale.scale if self._scale else None
            outputs, inputs = self._accumulator.accumulate(step.microbatches, scale)
            if self._hooks:
                self._hooks.after_backward()
            if going is not None:
                inputs["objective"] = torch.where(going, inputs["objective"], math.nan)
            reports = self.optimizer.step(step, inputs)
            if self._scale is not None:
                if reports["finite"].any():  # which waits for the device
                    self._scale.succeed()
                elif self._scale.back_off():
                    continue
            self.optimizer.count_step()
            return outputs, reports


def steps_to_queue(step: Step, outcome: Outcome, seconds: float) -> int:
    """Going by what one step took."""
    held = [*(batch.arrays for batch in step.microbatches), *outcome.outputs]
    size = sum(array.nbytes for arrays in held for array in arrays.values())
    return max(1, int(min(MOST_STEPS, _MOST_SECONDS / seconds, _MOST_BYTES / size)))
