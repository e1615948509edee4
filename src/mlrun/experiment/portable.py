"""The portable tier: an mlrun.nn.Module, which every engine can run."""

from collections.abc import Iterator
from typing import NamedTuple

from mlrun.data.source import Batches, Microbatch
from mlrun.errors import users_code
from mlrun.experiment.config.schema import Config, Target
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
    with users_code("The model cannot run on a batch of this data"):
        batch = source.draw(0).microbatches[0]
        # This also gives the model its starting weights.
        outputs = forward.run("train", weights, batch)[0]
        source.fill = not forward.averages_loss
        if trace:
            built = traced_program(
                forward, lambda mode: _samples(source, mode, config), config.optimizer, config.trainer
            )
        else:
            built = untraced_program(forward, config.optimizer, config.trainer)
    return Compiled(*built, batch.arrays | outputs)


def _samples(source: Batches, mode: str, config: Config) -> Iterator[tuple[Microbatch, Microbatch]]:
    """For each size of microbatch that `mode` meets, two of that size with different rows."""
    picks = source.picks(0)
    if mode == "train":
        picks += source.picks(source.steps_per_epoch - 1)
    elif not source.fill:
        for split in source.scored_splits:
            picks += source.scoring_picks(split)[-1:] + source.scoring_picks(split, config.trainer.max_val_batches)[-1:]
    for pick in {len(pick.rows): pick for pick in reversed(picks)}.values():
        others = (pick.rows + 1) % len(source.data.splits[pick.key.split])
        yield source.read(pick), source.read(pick._replace(rows=others))
