"""The Task of a torch.nn.Module, and its rehearsal at launch."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from mlrun.checks.report import Report
from mlrun.config.schema import Config, Target
from mlrun.data.keys import reseed_globals
from mlrun.data.source import DataSource, Microbatch
from mlrun.engines.torch.attribute_tree import checksum
from mlrun.engines.torch.attributes import say_unsaved
from mlrun.engines.torch.buffers import cannot_carry, changed_tensors
from mlrun.engines.torch.devices import HALVES, autocast, snapshot, use_device
from mlrun.engines.torch.engine import TorchEngine, building
from mlrun.engines.torch.session import TorchSession
from mlrun.engines.torch.spilling import page_out
from mlrun.errors import InputError, users_code
from mlrun.graph import Arrays, State
from mlrun.settings import SettingError
from mlrun.tasks.batched import Batched, Compiled, sample_of, with_batches
from mlrun.tasks.building import build_model, starting_weights
from mlrun.tasks.calling import Loss
from mlrun.tasks.kinds import TORCH
from mlrun.tasks.loading import TaskParts
from mlrun.tasks.loss_checks import LossProbe, require_rows_apart
from mlrun.tasks.optimizing import with_rules
from mlrun.tasks.step_argument import loss_at_start
from mlrun.tasks.task import BATCH_STATISTICS, CANNOT_CHECK, Examine, SteppedTask, Unsupported
from mlrun.tasks.torch.built_in_loss import BuiltInLoss
from mlrun.tasks.torch.matrices import outer_in_graph
from mlrun.tasks.torch.module import UserModule
from mlrun.tasks.torch.optimizer import ModuleOptimizer
from mlrun.tasks.torch.optimizer_target import optimizer_target
from mlrun.tasks.torch.schedulers import torch_scheduler
from mlrun.tasks.torch.torch_optimizer import RateHolder, TorchOptimizer, TorchOptimizerSpec
from mlrun.training.engine import Session
from mlrun.training.modes import carried_buffers
from mlrun.training.noise import at_step
from mlrun.training.updating import plan_update, update_program

log = logging.getLogger(__name__)

_CANNOT_RUN = "The model cannot run on a batch of this data"


@dataclass(frozen=True, kw_only=True)
class TorchTask(SteppedTask):
    """Its `state` is no copy: the weights are the module's own, so it holds only until a Session trains or loads."""

    kind = TORCH
    reads_lazily = True
    engine: TorchEngine
    module: UserModule
    optimizer_spec: TorchOptimizerSpec

    def __post_init__(self) -> None:
        self.engine.check_stepping(self.config.dtype)

    @contextlib.contextmanager
    def open(self, state: State) -> Iterator[Session]:
        spec = self.optimizer_spec
        kind = functools.partial(TorchOptimizer, spec=spec) if spec.optimizer or spec.scheduler else ModuleOptimizer
        make_optimizer = functools.partial(kind, plan=self.feed.update)
        with use_device(self.engine) as device:
            yield TorchSession(self.engine, self.feed.program, self.module, state, device, make_optimizer)

    @users_code(CANNOT_CHECK)
    def check_gradients(self, examine: Examine) -> Report:
        from mlrun.tasks.torch.gradcheck.subject import ModuleSubject

        module, batch = self.module, self.feed.source.draw(0).microbatches[0]
        with self.open(self.state):
            parameters = {name: module.parameters[name] for name in self.feed.program.trainable}
            return examine(ModuleSubject(module.roots, parameters, lambda: module.run("train", batch, {})["objective"]))

    def comparing_microbatches(self) -> contextlib.AbstractContextManager[Any]:
        from mlrun.tasks.torch.gradcheck.widening import Widening

        module, batch = self.module, self.feed.source.draw(0).microbatches[0]
        if any(module.parameters[name].dtype in HALVES for name in self.feed.program.trainable):
            raise Unsupported("The model trains weights in half precision, which round each microbatch's gradient.")
        module.attributes.restore(None, module.device)
        outputs, before = module.run("train", batch, {}), module.tensors()
        if any(name in before and not each.equal(before[name]) for name, each in outputs.items()):
            raise Unsupported(BATCH_STATISTICS)
        if changed := module.attributes.changed():
            raise Unsupported(f"The model keeps state in {changed[0]}, which passes from each microbatch to the next.")
        reseeded = at_step(batch._replace(key=batch.key._replace(step=1)), 0)
        if module.run("train", reseeded, {})["objective"] != outputs["objective"]:
            raise Unsupported("The model draws noise from torch, which is seeded for each microbatch.")
        return Widening(noting=False)

    def _schedule_name(self) -> str:
        spec = self.optimizer_spec
        return f"{self.config.scheduler} by {spec.interval}" if spec.scheduler else super()._schedule_name()


def torch_task(given: TaskParts) -> TorchTask:
    parts = with_batches(given, TORCH)
    config, module = _starting_module(parts, parts.model)

    def rebuild() -> UserModule:
        return _starting_module(parts, build_model(given.config_with_loss, given.runtime))[1]

    compiled, spec = _compile(module, rebuild, parts, with_rules(config, parts.runtime))
    return TorchTask(**parts.task_fields(config, compiled, spec.plateau_mode), module=module, optimizer_spec=spec)


def _starting_module(parts: Batched, model: Any) -> tuple[Config, UserModule]:
    config, source = parts.config, parts.source
    loss: Loss | None = parts.loss
    if not isinstance(config.engine, TorchEngine):
        raise SettingError("engine", "must be torch for a torch.nn.Module. Use engine=torch.")
    if isinstance(loss, torch.nn.Module) and any(each.requires_grad for each in loss.parameters()):
        raise SettingError("loss", "has parameters that would not be trained. Freeze them, or move them to the model.")
    if loss is not None and not isinstance(config.loss, Target):
        loss = BuiltInLoss(loss, config.dtype)
    with users_code(_CANNOT_RUN):
        reseed_globals(config.seed, "weights")
        with building(config.engine):  # weights on the meta device are drawn here, and a float64 run's widened
            module = UserModule(model, loss, config.dtype, source.data.ignore_index)
        module.row_is_leftover = source.microbatch_size > 1
        module.materialize(source.draw(0).microbatches[0])
        if config.engine.shard:
            module.offload()
    built = module.weights()
    config, weights = starting_weights(config, built, parts.fresh, model)
    if weights is not built:
        module.load(weights)
    return config, module


def _compile(
    module: UserModule, rebuild: Callable[[], UserModule], parts: Batched, config: Config
) -> tuple[Compiled, TorchOptimizerSpec]:
    source, runtime = parts.source, parts.runtime
    assert isinstance(config.engine, TorchEngine)
    trained = {name: tensor.requires_grad for name, tensor in module.parameters.items()}  # as built
    with users_code(_CANNOT_RUN), use_device(config.engine) as device, autocast(config.engine, device):
        module.place(device)
        before = _checksums(module)
        sample, outer = _rehearse(module, source, config.engine)
        changes_attributes = bool(module.attributes.changed())
        module.attributes.restore(None, device)
        module.place(device, dataclasses.replace(config.engine, compile=False))
    if module.recomputing:
        module.recomputing.replays_attributes = changes_attributes
    if overwritten := [name for name, each in _checksums(module).items() if each != before[name]]:
        if config.engine.processes > 1:
            raise InputError(cannot_carry(overwritten[0]))
        # Few models write to their parameters as they run, so none pays for a copy to go back to.
        module.load(rebuild().weights())
    weights = module.weights()
    for name, parameter in module.parameters.items():
        parameter.requires_grad_(trained[name])
    if isinstance(config.optimizer, Target):
        optimizer, sample_optimizer, rule = optimizer_target(config, module.parameters, runtime)
    else:
        optimizer, sample_optimizer, rule = None, None, config.optimizer
    buffers = [name for name in weights if name not in trained]
    update = plan_update(rule, config.trainer, weights, trained, buffers, lambda: outer)
    module.train_only({f"model/{path}" for path in update.trained})
    if any(module.parameters[f"model/{path}"].dtype in HALVES for path in update.trained):
        log.warning(
            "The model's weights are trained in half precision, as it was built, where small updates are rounded away. "
            "Build it in float32 and set engine.precision=bf16-mixed to keep them."
        )
    spec = TorchOptimizerSpec()
    if isinstance(config.scheduler, Target):
        epochs = math.ceil(config.trainer.total_steps(source.steps_per_epoch) / source.steps_per_epoch)
        # Only here, since a first torch optimizer takes a second to import the compiler.
        scheduled = sample_optimizer or RateHolder(rule.lr)
        spec = torch_scheduler(config.scheduler, scheduled, runtime, epochs if parts.fresh else None)
    program, state = update_program(update, weights, config.dtype)
    return Compiled(program, update, state, sample), dataclasses.replace(spec, optimizer=optimizer)


def _checksums(module: UserModule) -> dict[str, int]:
    sums = {}
    for name, parameter in module.parameters.items():
        sums[name] = checksum(parameter)
        page_out(parameter)
    return sums


def _rehearse(module: UserModule, source: DataSource, engine: TorchEngine) -> tuple[Arrays, set[str]]:
    """Runs the model on the first and the last microbatch of an epoch.

    Returns the first with its outputs, and the State names of the embeddings and output layers.
    """
    batch = source.draw(0).microbatches[0]
    outputs = module.run("train", batch, {})
    if not outputs["objective"].requires_grad and ("divisor" not in outputs or outputs["divisor"]):
        raise ValueError("the loss depends on no parameter that requires a gradient")
    outer = outer_in_graph(outputs["objective"], module.parameters)
    must_repeat = module.device.type == "cuda" and engine.deterministic
    if must_repeat and outputs["objective"].requires_grad and not module.offloaded:
        outputs["objective"].backward()  # which shows whether its kernels are repeatable
        module.module.zero_grad()
    if engine.processes > 1:
        carried = carried_buffers(name for name in outputs if name.startswith("model/"))
        if changed := changed_tensors(module.tensors(), {name: outputs[name] for name in carried}):
            raise InputError(cannot_carry(changed[0]))
    arrays = {name: snapshot(each) for name, each in outputs.items() if not name.startswith("model/")}
    sample = sample_of(batch, arrays, None if module.predicted is None else snapshot(module.predicted))
    del outputs  # and with them the activations
    module.count_is_inferred = module.last_was_plain_mean
    if last := source.leftover_row():
        with users_code(
            "An epoch ends with a batch of one row. Set trainer.drop_last=true, as the model cannot take it"
        ):
            module.run("train", last, {})
    say_unsaved(module.attributes.unsaved())
    if module.count_is_inferred:
        _probe_loss(module, source, sample, engine)
    return sample, outer


def _probe_loss(module: UserModule, source: DataSource, sample: Arrays, engine: TorchEngine) -> None:
    def score(batch: Microbatch) -> Arrays:
        with torch.no_grad():
            outputs = module.run("eval", batch, {})
        parts = np.array([float(each) for each in module.parts])
        return {name: snapshot(outputs[name]) for name in ("term/loss", "count")} | {"parts": parts}

    def loss(output: np.ndarray, y: np.ndarray) -> Any:
        function = loss_at_start(module.loss, 0)
        assert function is not None
        return function(*(torch.tensor(each, device=module.device) for each in (output, y)))

    if module.loss:
        require_rows_apart(loss, sample)
    rounded = engine.precision or any(each.dtype in HALVES for each in module.parameters.values())
    probe = LossProbe(score, source, tolerance=3e-2 if rounded else 1e-3)
    module.follows_means = probe.counts_add_up()
    module.proportions = probe.check()
