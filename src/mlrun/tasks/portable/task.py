"""The Task of a portable model: traced into a Program, or with `engine.trace=false` run as Python on NumPy."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mlrun import nn
from mlrun.autograd import Tensor
from mlrun.config.schema import Config, Target
from mlrun.data.dataset import SPLITS
from mlrun.data.source import DataSource, Microbatch
from mlrun.engines.numpy.engine import NumpyEngine
from mlrun.errors import users_code
from mlrun.graph import Arrays, Program, State
from mlrun.tasks.batched import Compiled, sample_of, with_batches
from mlrun.tasks.building import starting_weights
from mlrun.tasks.kinds import PORTABLE
from mlrun.tasks.loading import TaskParts
from mlrun.tasks.loss_checks import LossProbe, require_rows_apart
from mlrun.tasks.optimizing import with_rules
from mlrun.tasks.portable.eager import EagerSession
from mlrun.tasks.portable.forward import Forward
from mlrun.tasks.portable.tracing import compile_model
from mlrun.tasks.step_argument import loss_at_start
from mlrun.tasks.task import BATCH_STATISTICS, CANNOT_CHECK, Examine, SteppedTask, Unsupported
from mlrun.training.engine import Session
from mlrun.training.stackable import stack_key, stack_limit

if TYPE_CHECKING:
    from mlrun.checks.report import Report


@dataclass(frozen=True, kw_only=True)
class PortableTask(SteppedTask):
    kind = PORTABLE
    forward: Forward

    def __post_init__(self) -> None:
        if self.program:
            self.engine.check(self.program)

    @property
    def program(self) -> Program | None:
        """None if the model is not traced."""
        return self.feed.program if isinstance(self.feed.program, Program) else None

    @property
    def reads_lazily(self) -> bool:  # type: ignore[override]
        return type(self.engine) is NumpyEngine  # a plugin's engine is promised whole arrays

    def stack_key(self) -> Hashable | None:
        return stack_key(self.feed, self.config.trainer)

    def stack_program(self) -> Program:
        assert self.program
        return self.program

    def stack_limit(self) -> int:
        return stack_limit(self.engine, self.program) if self.program else 1

    @contextlib.contextmanager
    def open(self, state: State) -> Iterator[Session]:
        if self.program:
            with self.engine.open(self.program, state) as session:
                yield session
        else:
            assert isinstance(self.engine, NumpyEngine)
            with self.engine.running(()):
                yield EagerSession(self.feed.program, self.forward, state)

    @users_code(CANNOT_CHECK)
    def check_gradients(self, examine: Examine) -> "Report":
        from mlrun.tasks.portable.gradcheck import GraphSubject, UntracedSubject

        batch, trainable = self.feed.source.draw(0).microbatches[0], self.feed.program.trainable
        with self.open(self.state) as session:
            if not self.program:
                return examine(UntracedSubject(self.forward, self.state, batch, trainable))
            subject = GraphSubject(self.program.train[batch.rows], self.state, batch, trainable, session)
            subject.unreached = self.program.unused
            return examine(subject)

    def portable_sample(self) -> tuple[Program, Microbatch]:
        if not self.program or any(node.custom for graph in self.program.train.values() for node in graph.nodes):
            raise Unsupported("Only NumPy runs a model that is not traced, or that has a custom Function.")
        return self.program, self.feed.draw(0, self.state).microbatches[0]

    def comparing_microbatches(self) -> contextlib.AbstractContextManager[None]:
        program = self.feed.program
        normalizes = any(node.op == "batch_norm" for graph in program.graphs("train").values() for node in graph.nodes)
        if normalizes or any(name.startswith("written/") for name in program.update.inputs):
            raise Unsupported(BATCH_STATISTICS)
        return contextlib.nullcontext()


def portable_task(given: TaskParts) -> PortableTask:
    parts = with_batches(given, PORTABLE)
    forward = Forward(parts.model, parts.loss, parts.config.dtype, parts.source.data.ignore_index)
    config, weights = starting_weights(parts.config, forward.weights(), parts.fresh, parts.model)
    compiled = _compile(forward, weights, parts.source, with_rules(config, parts.runtime), parts.engine.traces)
    task = PortableTask(**parts.task_fields(config, compiled), forward=forward)
    return _with_executor(task, given.runs_alike) if given.fresh else task


def _with_executor(task: PortableTask, runs: int) -> PortableTask:
    """Decides whether a new run on NumPy is compiled, and records that in its config."""
    engine, trainer = task.engine, task.config.trainer
    if not isinstance(engine, NumpyEngine):
        return task
    microbatches = math.ceil((trainer.batch_size or 1) / (trainer.microbatch_size or trainer.batch_size or 1))
    engine = engine.decided(task.program, runs * task.loop_settings.total_steps, microbatches)
    return dataclasses.replace(task, engine=engine, config=dataclasses.replace(task.config, engine=engine))


def _compile(forward: Forward, weights: State, source: DataSource, config: Config, trace: bool) -> Compiled:
    source.filled, forward.row_is_leftover = _fillable(forward, config), source.microbatch_size > 1
    with users_code("The model cannot run on a batch of this data"):
        batch = source.draw(0).microbatches[0]
        # This also gives the model its starting weights.
        outputs = forward.run("train", weights, batch)[0]
        sample = sample_of(batch, outputs, None if forward.predicted is None else forward.predicted.data)
        if forward.count_is_inferred:
            if loss := loss_at_start(forward.loss, Tensor(0)):
                require_rows_apart(lambda output, y: loss(Tensor(output), Tensor(y)), sample)
            probe = LossProbe(functools.partial(_probed, forward, weights), source)
            forward.follows_ratios = probe.counts_add_up()
            probe.check()
        return Compiled(*compile_model(forward, functools.partial(_samples, source, config), config, trace), sample)


def _samples(source: DataSource, config: Config, mode: str) -> Iterator[tuple[Microbatch, Microbatch]]:
    """mlrun's own models and losses need no second trace to show that they repeat themselves."""
    for first, second in source.samples(mode, config.trainer.max_val_batches):
        yield first, first if _is_shipped(config) else second


def _is_shipped(config: Config) -> bool:
    return type(config.model).__module__.startswith("mlrun.models.") and not isinstance(config.loss, Target)


def _probed(forward: Forward, weights: State, batch: Microbatch) -> Arrays:
    return forward.run("eval", weights, batch)[0] | {"parts": np.array([part.item() for part in forward.parts])}


def _fillable(forward: Forward, config: Config) -> tuple[str, ...]:
    """Filling saves tracing each size. Only of mlrun's own models and losses is it known that rows stay apart."""
    if not _is_shipped(config):
        return ()
    normalizes = any(isinstance(each, nn.BatchNorm1d | nn.BatchNorm2d) for _, each in forward.model.named_modules())
    return ("val", "test") if normalizes else SPLITS
