"""The portable tier: an mlrun.nn.Module, which every engine can run."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mlrun import nn
from mlrun.autograd import Tensor
from mlrun.data.dataset import SPLITS
from mlrun.data.source import Batches, Microbatch
from mlrun.errors import users_code
from mlrun.experiment.config.schema import Config, Target
from mlrun.experiment.cutting import LossProbe, require_rows_apart
from mlrun.graph import Arrays, Program, State
from mlrun.optim.rules import Rule
from mlrun.optim.update import Update
from mlrun.settings import SettingError
from mlrun.training.forward import Forward
from mlrun.training.program import traced_program, untraced_program


class Compiled(NamedTuple):
    program: Program
    update: Update
    state: State
    sample: Arrays  # one microbatch, with the model's outputs for it


def compile_portable(forward: Forward, weights: State, source: Batches, config: Config, trace: bool) -> Compiled:
    for section in ("optimizer", "scheduler"):
        if isinstance(getattr(config, section), Target):
            raise SettingError(f"{section}._target_", f"is only for a torch.nn.Module. Name one of mlrun's {section}s.")
    assert isinstance(config.optimizer, Rule)
    source.filled, forward.row_is_leftover = _fillable(forward, config), source.microbatch_size > 1
    with users_code("The model cannot run on a batch of this data"):
        batch = source.draw(0).microbatches[0]
        # This also gives the model its starting weights.
        sample = sample_of(
            batch,
            forward.run("train", weights, batch)[0],
            None if forward.predicted is None else forward.predicted.data,
        )
        if forward.count_is_inferred:
            if loss := forward.loss:
                require_rows_apart(lambda output, y: loss(Tensor(output), Tensor(y)), sample)
            LossProbe(lambda part: forward.run("eval", weights, part)[0], source).check()
        if trace:
            built = traced_program(
                forward, lambda mode: _samples(source, mode, config), config.optimizer, config.trainer
            )
        else:
            built = untraced_program(forward, config.optimizer, config.trainer)
    return Compiled(*built, sample)


def sample_of(batch: Microbatch, outputs: Arrays, predicted: np.ndarray | None) -> Arrays:
    """Without `y` if the loss `predicted` other targets, as a causal model shifts them: metrics would be misaligned."""
    sample = batch.arrays | outputs
    if predicted is not None and "y" in sample and sample["y"].ndim > 1 and sample["y"].dtype.kind == "i":
        return {name: each for name, each in sample.items() if name != "y" or np.array_equal(each.flat, predicted.flat)}
    return sample


def _fillable(forward: Forward, config: Config) -> tuple[str, ...]:
    """Filling saves tracing each size. Only of mlrun's own models and losses is it known that rows stay apart."""
    if isinstance(config.model, Target) or isinstance(config.loss, Target):
        return ()
    normalizes = any(isinstance(each, nn.BatchNorm1d | nn.BatchNorm2d) for _, each in forward.model.named_modules())
    return ("val", "test") if normalizes else SPLITS


def _samples(source: Batches, mode: str, config: Config) -> Iterator[tuple[Microbatch, Microbatch]]:
    """For each size of microbatch that `mode` meets, two of that size with different rows."""
    picks = source.picks(0)
    if mode == "train":
        picks += source.picks(source.steps_per_epoch - 1)
    else:
        picks = picks[:1]
        for split in source.scored_splits:
            for most in (None, config.trainer.max_val_batches):
                scored = source.scoring_picks(split, most)
                picks += scored[:1] + scored[-1:]
    for pick in {len(pick.rows): pick for pick in reversed(picks)}.values():
        others = (pick.rows + 1) % len(source.data.splits[pick.key.split])
        yield source.read(pick), source.read(pick._replace(rows=others))
