"""Following a sweep's project or data to where it has been moved. Its fingerprint then shows that it is the same."""

import copy
import dataclasses
import functools
import logging
import os
import re
from pathlib import Path
from typing import Any

from mlrun.config.compose import compose
from mlrun.config.files import read_tree, to_yaml
from mlrun.config.interpolation import escape, leaves, map_leaves, map_text
from mlrun.config.overrides import Override
from mlrun.config.schema import Config, Target, check_config
from mlrun.settings import Origin, SettingError, absolute_path
from mlrun.sweep.plan import Plan

log = logging.getLogger(__name__)


def data_paths(config: Config) -> dict[str, str]:
    """The `data` settings that name a file or folder which exists."""
    keys = config.data.keys if isinstance(config.data, Target) else vars(config.data)
    texts = ((key, value) for key, value in leaves(keys, "data") if isinstance(value, str))
    return {key: text for key, text in texts if os.path.isabs(text) and os.path.exists(text)}


def names_data(override: Override) -> bool:
    """Whether it says where the data is."""
    if not override.key.startswith("data.") or not isinstance(override.value, str):
        return False
    named_like_a_path = re.search(r"(path|root|dir|file|folder)$", override.key)
    return bool(named_like_a_path) or os.path.exists(absolute_path(override.value, Path()))


def with_data_at(plan: Plan, override: Override) -> Plan:
    key, path = override.key, absolute_path(override.value, Path())
    swept = {name for axis in plan.axes for name in axis.keys}
    if swept & {key, "data", "data.name", "data._target_"}:
        raise SettingError(key, "differs between trials, so one path cannot replace it. Leave links in its place.")
    if not os.path.exists(path):
        raise SettingError(key, f"names {path}, which does not exist. Check the path.")
    compositions = copy.deepcopy(plan.compositions)
    for frozen in compositions.values():
        *sections, name = key.split(".")
        try:
            functools.reduce(dict.__getitem__, sections, frozen["tree"])[name] = escape(path)
        except (KeyError, TypeError):
            raise SettingError(key, "is not in this sweep's config. Check the key.") from None
        frozen["origins"].pop(key, None)
    return dataclasses.replace(plan, compositions=compositions, moved=True)


def following_project(plan: Plan, folder: Path, runs_dir: Path | None) -> Plan:
    """`runs_dir` is where the sweep was made, and `folder` is where it is now."""
    old, new = runs_dir, folder.parent
    if old and not old.exists():
        while old.name == new.name and not old.parent.exists():
            old, new = old.parent, new.parent
        plan = _moved(plan, old, new)
    if not os.path.isdir(plan.directory):
        plan = _moved(plan, Path(plan.directory), Path.cwd())
    return plan


def config_on_resume(folder: Path, planned: Config) -> Config | None:
    """A trial's saved config with its data where the plan now has it. None if that is where it was."""
    composition = compose(str(folder / "config.yaml"))
    saved, paths = _places(check_config(composition)), _places(planned)
    if not (moves := [Override(key, escape(path), Origin()) for key, path in paths.items() if saved.get(key) != path]):
        return None
    composition.override(moves)
    return check_config(composition)


def config_file_now(path: Path, planned: Config) -> bytes:
    """A trial's config.yaml, with the paths that the plan now has. One from the environment stays a reference."""
    paths = _places(planned) | {"runs_dir": planned.runs_dir}

    def now(key: str, value: Any) -> Any:
        return escape(paths[key]) if key in paths and "${oc.env:" not in str(value) else value

    return to_yaml(map_leaves(read_tree(path), now)).encode()


def _places(config: Config) -> dict[str, str]:
    directory = config.tree().get("command", {}).get("dir")
    return data_paths(config) | ({"command.dir": directory} if directory else {})


def _moved(plan: Plan, old: Path, new: Path) -> Plan:
    def follow(text: str) -> str:
        return str(new) + text.removeprefix(str(old)) if f"{text}/".startswith(f"{old}/") else text

    log.warning("%s is gone, so the sweep's files are now looked for in %s.", old, new)
    changes: dict[str, Any] = {
        name: map_text(getattr(plan, name), follow) for name in ("compositions", "directory", "code", "launcher")
    }
    for name in ("axes", "repeated"):
        changes[name] = [
            dataclasses.replace(axis, values=map_text(axis.values, follow), folder=follow(axis.folder))
            for axis in getattr(plan, name)
        ]
    weights = {follow(reference): follow(file) for reference, file in plan.weights.items()}
    return dataclasses.replace(plan, **changes, weights=weights, moved=True)
