"""Which parameters an update trains, and the update as a Graph."""

from collections.abc import Mapping, Sequence

from mlrun.errors import InputError
from mlrun.graph import State, UpdateProgram
from mlrun.optim.rules import Rule
from mlrun.optim.update import Update, assign_groups
from mlrun.training.modes import carried_buffers
from mlrun.training.settings import TrainerSettings


def plan_update(
    rule: Rule, trainer: TrainerSettings, weights: State, parameters: Mapping[str, bool], written: Sequence[str]
) -> Update:
    """`parameters` says, by State name, whether each one gets a gradient."""
    groups = assign_groups(rule.groups, {_path(name): len(weights[name].shape) for name in parameters})
    trained = {path: group for path, group in groups.items() if parameters[f"model/{path}"] and not group.frozen}
    if not trained:
        raise InputError("There is nothing to train: the loss depends on no parameter that is not frozen.")
    grad_norm = float(trainer.track_grad_norm) if trainer.track_grad_norm else None
    buffers = [_path(name) for name in written]
    return Update(rule, trained, buffers, trainer.clip_norm, trainer.clip_value, grad_norm, trainer.ema_decay)


def update_program(update: Update, weights: State, dtype: str) -> tuple[UpdateProgram, State]:
    """With the State before the first step."""
    state = update.initial_state(weights)
    trainable = tuple(f"model/{path}" for path in update.trained)
    carried = carried_buffers(f"model/{path}" for path in update.written)
    return UpdateProgram(dtype, trainable, update.graph(state, dtype), carried), state


def _path(name: str) -> str:
    return name.removeprefix("model/")
