"""Which settings a resumed run may change. Each is applied and recorded, or refused with the way to fork the run."""

import contextlib
import json
import shlex
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from mlrun.config.schema import Config
from mlrun.config.user_code import importing_from
from mlrun.config.user_rules import is_torch_target
from mlrun.errors import InputError
from mlrun.graph import State
from mlrun.runs.record import read_record
from mlrun.settings import join_key
from mlrun.tasks.first_release import was_converted
from mlrun.training.engine import ENGINE_STATE
from mlrun.training.unused import MISSED

# These define what the saved weights, counts and best value mean.
_FIXED = (
    "seed", "dtype", "model*", "loss*", "metrics", "optimizer.name", "optimizer._target_",
    "trainer.batch_size", "trainer.shuffle", "trainer.monitor", "trainer.mode", "trainer.init_*",
    "trainer.drop_last", "data.positive", "data.rules",
)  # fmt: skip
# Of those, what a fork may change as it begins, if the checkpoint still fits. All but the seed void its best score.
_RESCORING = ("model.*", "loss.*")
_FORKABLE = ("seed", *_RESCORING)
# These say where and how a run is carried out, so they may change even when it has no steps left.
_INERT = ("tags", "vars*", "engine*", "data.*path", "data.root", "trackers", "launcher*", "environment*")


class Change(NamedTuple):
    key: str
    old: Any
    new: Any

    def matches(self, patterns: tuple[str, ...]) -> bool:
        return any(fnmatchcase(self.key, pattern) for pattern in patterns)

    @property
    def suits_a_fork(self) -> bool:
        return self.matches(_FORKABLE) and not self.matches(("*.name", "*._target_"))

    @property
    def voids_best(self) -> bool:
        return self.matches(_RESCORING)

    @property
    def needs_steps(self) -> bool:
        return not self.matches(_INERT)


def settings_text(config: Config) -> str:
    """What run.json keeps of the settings, by which an edit of config.yaml is known for a change."""
    return json.dumps(config.tree(), default=str, separators=(",", ":"))


def find_changes(old: Config, new: Config, folder: Path) -> list[Change]:
    """`old` is what the run's config.yaml holds. Where run.json says otherwise, that is what the run went by."""
    before, after = (json.loads(settings_text(config)) for config in (old, new))
    with contextlib.suppress(ValueError, RecursionError):  # the earliest runs have no such text
        before = _overlaid(before, json.loads(read_record(folder).settings))
    return [each for each in _differences(before, after, "") if each.key not in ("runs_dir", "run_id")]


def allowed_changes(old: Config, new: Config, folder: Path) -> list[Change]:
    changes = find_changes(old, new, folder)
    is_tuned = any(change.matches(("optimizer*", "scheduler*")) for change in changes)
    restored = _restored_by_torch(old, new, folder) if is_tuned else ()
    record = read_record(folder)
    new_fork = record.forked_from and not record.owner
    for change in changes:
        if change.matches((*_FIXED, *restored)) and not (new_fork and change.suits_a_fork):
            cause = f"{change.key} cannot change within a run: it is {change.old}, not {change.new}."
            if change.suits_a_fork:
                cause += " If the checkpoint still fits, `mlrun fork` can change it and keep all else."
            raise refusal(folder, cause)
    return changes


def require_same_state(expected: State, saved: State, folder: Path) -> None:
    for name in sorted(expected.keys() | saved.keys()):
        if name.startswith((ENGINE_STATE, MISSED)):
            continue
        if name in expected and name in saved and was_converted(expected[name], saved[name]):
            continue
        now, then = (
            f"{side[name].dtype}{list(side[name].shape)}" if name in side else "absent" for side in (expected, saved)
        )
        if now != then:
            raise refusal(folder, f"The checkpoint does not fit these settings: {name} is {then} there and {now} now.")


def _restored_by_torch(old: Config, new: Config, folder: Path) -> tuple[str, ...]:
    """A torch optimizer or scheduler restores its settings from its own state, which a Rule or a Schedule does not."""
    with importing_from([folder / "code"]):
        if is_torch_target(old.scheduler, "scheduler") or is_torch_target(new.scheduler, "scheduler"):
            return "scheduler*", "optimizer*"
        return ("optimizer*",) if is_torch_target(old.optimizer, "optimizer") else ()


def refusal(folder: Path, cause: str) -> InputError:
    conf, weights = (shlex.quote(text) for text in (f"conf={folder / 'config.yaml'}", f"trainer.init_from={folder}"))
    return InputError(
        f"{cause} Fork the run from its weights alone like this, or leave out init_from for new ones:\n"
        f"  mlrun train {conf} {weights} KEY=VALUE"
    )


def _overlaid(tree: Any, recorded: Any) -> Any:
    """A key that the schema has gained since the run began is no change."""
    if isinstance(tree, list) and isinstance(recorded, list) and len(tree) == len(recorded):
        return [_overlaid(*pair) for pair in zip(tree, recorded, strict=True)]
    if not isinstance(tree, dict) or not isinstance(recorded, dict) or "_target_" in recorded:
        return recorded
    return tree | {key: _overlaid(tree.get(key), value) for key, value in recorded.items()}


def _differences(old: Any, new: Any, key: str) -> Iterator[Change]:
    if isinstance(old, dict) and isinstance(new, dict):
        # Keys that went with a swapped option are no changes of their own.
        for name in {**old, **new} if old.get("name") == new.get("name") else new:
            yield from _differences(old.get(name), new.get(name), join_key(key, name))
    elif old != new and repr(old) != repr(new):  # NaN is not equal to itself
        yield Change(key, old, new)
