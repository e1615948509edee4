"""`data: rollouts`: the Task that trains a stochastic program."""

import dataclasses
import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mlrun import nn
from mlrun.autograd import Tensor
from mlrun.autograd.context import FLOAT, setting
from mlrun.checks.report import Report
from mlrun.config.options import option_class
from mlrun.config.schema import Config, Target
from mlrun.config.user_code import instantiate
from mlrun.data.keys import reseed_globals
from mlrun.data.source import Microbatch
from mlrun.errors import InputError, users_code
from mlrun.models.programs import ProgramSettings
from mlrun.optim.schedules import Plateau
from mlrun.settings import SettingError
from mlrun.stochastic import Program
from mlrun.stochastic.episodes import Episodes
from mlrun.stochastic.runner import RolloutError, Runner
from mlrun.stochastic.source import Rollouts
from mlrun.stochastic.surrogate import Site, Surrogate
from mlrun.tasks.building import choose_engine, run_schedule_for, starting_weights, with_callbacks
from mlrun.tasks.kinds import ROLLOUTS
from mlrun.tasks.loading import TaskParts
from mlrun.tasks.metrics import choose_monitor
from mlrun.tasks.optimizing import with_rules
from mlrun.tasks.portable.forward import Declare, Forward
from mlrun.tasks.portable.task import PortableTask
from mlrun.tasks.portable.tracing import compile_model
from mlrun.tasks.rollouts.settings import RolloutSettings
from mlrun.tasks.task import Examine, loop_settings_for
from mlrun.training.feed import Feed
from mlrun.training.terms import RESERVED

DEFAULT_BATCH_SIZE, DEFAULT_EPOCHS, MAX_BATCH_SIZE = 32, 12, 100_000


@dataclass(frozen=True, kw_only=True)
class RolloutTask(PortableTask):
    """Its Source plays the rollouts, and any engine trains on the calls that they record."""

    kind = ROLLOUTS

    def check_gradients(self, examine: Examine) -> Report:
        """The gradient is an estimate, so it is tested for bias instead."""
        from mlrun.tasks.rollouts.bias import check_bias

        return Report(check_bias(self))

    def _loss_name(self) -> str:
        return "the rollouts' cost"


def rollout_task(parts: TaskParts) -> RolloutTask:
    config, runtime, settings = parts.config, parts.runtime, parts.config.data
    assert isinstance(settings, RolloutSettings)
    _refuse_what_does_not_apply(config)
    engine = choose_engine(config, ROLLOUTS.default_engine)
    trainer = config.trainer
    batch_size = trainer.batch_size or max(DEFAULT_BATCH_SIZE, trainer.microbatch_size or 1)
    if batch_size < 2 and settings.baseline == "leave_one_out":
        raise SettingError("trainer.batch_size", "leaves no other rollout for a baseline. Set data.baseline=none.")
    microbatch_size = engine.microbatch_size(batch_size, trainer.microbatch_size)
    epochs = trainer.epochs or (None if trainer.max_steps else DEFAULT_EPOCHS)
    trainer = dataclasses.replace(trainer, batch_size=batch_size, microbatch_size=microbatch_size, epochs=epochs)
    config = dataclasses.replace(config, engine=engine, trainer=trainer)

    with setting(FLOAT, np.dtype(config.dtype)), users_code("model"):
        runner = Runner(settings.concurrency, settings.timeout)
        episodes = Episodes(build_program(config, runtime), runner, settings.baseline, RESERVED)
        surrogate = Surrogate([], episodes.ops)
        forward = _SurrogateForward(surrogate, lambda output, y: output, config.dtype)
        config, weights = starting_weights(config, forward.weights(), parts.fresh)
        surrogate.load(weights)
        surrogate.sites = _probe(episodes, config.seed)
    source = Rollouts(
        episodes=episodes,
        surrogate=surrogate,
        seed=config.seed,
        dtype=config.dtype,
        batch_size=batch_size,
        microbatch_size=microbatch_size,
        steps_per_epoch=settings.steps_per_epoch,
    )

    ruled = with_rules(config, runtime)
    with users_code("The program's modules cannot run on a batch"):
        pair = _two_microbatches(source)
        program, update, state = compile_model(forward, lambda mode: [pair], ruled, engine.traces)
    run_schedule = run_schedule_for(ruled, update.rule.lr, settings.steps_per_epoch)
    monitor, mode = choose_monitor(config, list(episodes.logged), [], has_validation=False)
    feed = Feed(program, source, update, run_schedule, [])
    return RolloutTask(
        config=config,
        engine=with_callbacks(engine, runtime),
        data=source,
        loop_settings=loop_settings_for(config, feed, monitor, mode),
        state=state,
        feed=feed,
        forward=forward,
    )


class _SurrogateForward(Forward):
    def _call(self, mode: str, batch: Microbatch, declare: Declare) -> dict[str, Tensor]:
        """The surrogate's value means nothing, so it is not logged. The rollouts report the loss."""
        outputs = super()._call(mode, batch, declare)
        return {name: each for name, each in outputs.items() if mode != "train" or not name.startswith("term/")}


def _refuse_what_does_not_apply(config: Config) -> None:
    trainer = config.trainer
    unused = {
        "loss": config.loss != option_class("loss", "auto")(),
        "metrics": config.metrics not in ("auto", ()),
        "trainer.shuffle": trainer.shuffle is False,
        "trainer.drop_last": trainer.drop_last,
        "trainer.max_val_batches": trainer.max_val_batches,
        "trainer.ema_decay": trainer.ema_decay,
    }
    if key := next(filter(unused.get, unused), None):
        raise SettingError(key, "does not apply to a program, whose rollouts give its loss and metrics. Remove it.")
    monitored = {
        "scheduler": isinstance(config.scheduler, Plateau),
        **{f"trainer.{key}": getattr(trainer, key) for key in ("early_stop_patience", "mode")},
    }
    if not trainer.monitor and (key := next(filter(monitored.get, monitored), None)):
        raise SettingError(
            key, "needs a value to watch, and a program has no validation. Set trainer.monitor=train/loss."
        )
    if (trainer.batch_size or trainer.microbatch_size or 0) > MAX_BATCH_SIZE:
        raise SettingError("trainer.batch_size", f"is over the limit of {MAX_BATCH_SIZE:,} rollouts a step. Lower it.")


def build_program(config: Config, runtime: Mapping[str, Any]) -> Program:
    reseed_globals(config.seed, "model")
    nn.manual_seed(config.seed)
    if isinstance(config.model, ProgramSettings):
        return config.model.program()
    if not isinstance(config.model, Target):
        raise SettingError(
            "model", f"is {config.model.name}, but rollouts need poisson, corridor, variational or a model._target_."
        )
    program = instantiate(config.model, "model", runtime)
    if not isinstance(program, Program):
        raise SettingError("model._target_", f"must give an mlrun.stochastic.Program, not {type(program).__name__}.")
    if not inspect.iscoroutinefunction(program.rollout):
        raise SettingError("model._target_", "must give a Program whose rollout is `async def`.")
    return program


def _probe(episodes: Episodes, seed: int) -> list[Site]:
    for op in episodes.ops.values():
        for path, module in op.module.named_modules():
            if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
                raise InputError(f"model: {op.name}.{path} needs a batch, but an op sees one example. Use LayerNorm.")
    try:
        episodes.probe(seed)
    except RolloutError as error:
        raise InputError(f"model: in a trial before step 1, {error}") from error
    for site in episodes.sites.values():
        site.require_repeatable()
    return list(episodes.sites.values())


def _two_microbatches(source: Rollouts) -> tuple[Microbatch, Microbatch]:
    """With different values, so that tracing can tell an input from a constant."""
    sites = source.surrogate.sites
    ones = [[site.filler._replace(cotangents=[each + 1 for each in site.filler.cotangents])] for site in sites]
    return source.microbatches([[] for _ in sites], 0)[0], source.microbatches(ones, 0)[0]
