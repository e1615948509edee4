"""Which parameters an update trains, by which rules, and the update as a Graph."""

import dataclasses
import logging
from collections.abc import Callable, Collection, Mapping, Sequence

from mlrun.errors import InputError, users_code
from mlrun.graph import State, UpdateProgram
from mlrun.optim.checks import check_rule, is_shipped
from mlrun.optim.matrices import is_matrix
from mlrun.optim.rules import Group, Rule
from mlrun.optim.update import Update, assign_groups
from mlrun.settings import SettingError
from mlrun.training.modes import carried_buffers
from mlrun.training.settings import TrainerSettings

log = logging.getLogger(__name__)


def plan_update(
    rule: Rule,
    trainer: TrainerSettings,
    weights: State,
    parameters: Mapping[str, bool],
    written: Sequence[str],
    outer_matrices: Callable[[], Collection[str]] = frozenset,
) -> Update:
    """`parameters` says, by State name, whether each one gets a gradient.

    `outer_matrices` finds the State names of the embeddings and output layers, for a rule that leaves those to another.
    """
    groups = assign_groups(rule.groups, {_path(name): len(weights[name].shape) for name in parameters})
    trained = {path: group for path, group in groups.items() if parameters[f"model/{path}"] and not group.frozen}
    if not trained:
        raise InputError("There is nothing to train: the loss depends on no parameter that is not frozen.")
    outer = outer_matrices() if rule.fallback else ()
    trained = {
        path: _with_fallback(group, rule, is_matrix(weights[f"model/{path}"]), f"model/{path}" in outer)
        for path, group in trained.items()
    }
    grad_norm = float(trainer.track_grad_norm) if trainer.track_grad_norm else None
    buffers = [_path(name) for name in written]
    update = Update(rule, trained, buffers, trainer.clip_norm, trainer.clip_value, grad_norm, trainer.ema_decay)
    _check_rules(update, weights)
    return update


def update_program(update: Update, weights: State, dtype: str) -> tuple[UpdateProgram, State]:
    """With the State before the first step."""
    with users_code("optimizer"):
        state = update.initial_state(weights)
        graph = update.graph(state, dtype)
    trainable = tuple(f"model/{path}" for path in update.trained)
    carried = carried_buffers(f"model/{path}" for path in update.written)
    return UpdateProgram(dtype, trainable, graph, carried), state


def describe_rules(update: Update) -> dict[str, str]:
    """For the lines at launch: the parameters that each further rule has, if there is more than one rule."""
    described = []
    for prefix, rule in list(update.rules.items())[1:]:
        paths = [path for path in update.trained if update.prefix_of(path) == prefix]
        paths.sort(key=lambda path: path.endswith("bias") or "norm" in path)  # the telling ones first
        listed = ", ".join(paths[:4]) + (f" and {len(paths) - 4:,} more" if len(paths) > 4 else "")
        described.append(f"{rule.name} at {rule.lr:g} for {listed}")
    return {"groups": "; ".join(described)} if described else {}


def _with_fallback(group: Group, rule: Rule, matrix: bool, outer: bool) -> Group:
    """A group that names a rule for hidden matrices gives it every matrix that it matches."""
    fallback = (group.optimizer or rule).fallback
    is_hidden = matrix and (group.optimizer or not outer)
    return group if is_hidden or fallback is None else dataclasses.replace(group, optimizer=fallback)


def _check_rules(update: Update, weights: State) -> None:
    for prefix, rule in update.rules.items():
        groups = {path: group for path, group in update.trained.items() if update.prefix_of(path) == prefix}
        if rule.lr and not update.rule.lr:
            raise SettingError(
                "optimizer.lr", f"is 0, and the rate of {rule.name} moves in proportion to it. Use a frozen group."
            )
        if not groups and rule.fallback:
            log.warning("%s trains nothing: it is for hidden matrices, and none is left to it.", rule.name)
        if groups and not is_shipped(rule):
            with users_code(f"optimizer: {rule.name}"):
                check_rule(rule, [weights[f"model/{path}"] for path in groups], groups.values())


def _path(name: str) -> str:
    return name.removeprefix("model/")
