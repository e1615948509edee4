"""Keeping all of a sweep's trials on the data that its first ones had.

`.data/` holds the first fingerprint that was seen under each set of data settings, and for each set of files. A trial
whose settings have been seen must match. One with new settings, such as the next fold, has nothing to match, so if
its files have been touched, the earlier trial's data is loaded again.
"""

import contextlib
import hashlib
import itertools
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from typing_extensions import TypedDict

from mlrun.checks.progress import quietly
from mlrun.config.schema import Config, Target
from mlrun.config.user_code import importing_from
from mlrun.data.dataset import Dataset, Split
from mlrun.data.keys import Key
from mlrun.data.user_datasets import SampleSplit
from mlrun.errors import InputError
from mlrun.files import create_json, read_regular, write_json
from mlrun.settings import Index, conforms
from mlrun.sweep.configs import config_at
from mlrun.sweep.plan import trial_name
from mlrun.sweep.relocation import data_paths
from mlrun.sweep.state import SweepState
from mlrun.tasks.assemble import assemble
from mlrun.tasks.detection import has_rows
from mlrun.tasks.kinds import recorded_kind
from mlrun.tasks.loading import load_data
from mlrun.tasks.needs import engine_keys
from mlrun.tasks.shared import Shared
from mlrun.tasks.task import Task
from mlrun.training.scores import is_target

_STAMPED_ENTRIES = 1000  # of a folder
_IF_MOVED = "If the data has only moved, resume the sweep with its new place, as in data.path=FILE."


class _Seen(TypedDict):
    trial: Index
    fingerprint: str
    tier: str
    stamp: str  # of the files' sizes and times


class SameData:
    def __init__(self, state: SweepState) -> None:
        self._state, self._folder = state, state.folder / ".data"

    def assemble(self, number: int, config: Config, shared: Shared) -> Task:
        """A trial that has not begun, unless its data has changed. The user's code must be importable."""
        stamp, by_files = _stamp(config), self._path(data_paths(config))
        if (seen := _read(by_files)) and seen["stamp"] != stamp:
            self._require_unchanged(seen)
            write_json(by_files, seen | {"stamp": stamp})
        task = assemble(config, self._state.trial_folder(number), True, shared)
        ours = _Seen(trial=number, fingerprint=task.fingerprint, tier=task.tier, stamp=stamp)
        if (first := self._remember(config, ours))["fingerprint"] != ours["fingerprint"]:
            raise _changed(first, config)
        self._require_same_targets(number, config, task)
        return task

    def check_on_resume(self, roots: list[Path]) -> None:
        """Refuses before any trial is touched. Own data is left to the jobs of a queued sweep, whose nodes have it."""
        state = self._state
        begun = [number for number, trial in enumerate(state.trials) if trial.total_steps]
        if not begun:
            shutil.rmtree(self._folder, ignore_errors=True)
        found, checked = [], set()
        for number in begun:
            config, facts = self._config(number), state.run(number).record
            if not facts.fingerprint:
                continue
            seen = _Seen(trial=number, fingerprint=facts.fingerprint, tier=facts.tier, stamp="")
            found.append((config, seen))
            is_own = isinstance(config.data, Target) or recorded_kind(seen["tier"], "").has_loaders
            source = _source(config), *data_paths(config).values()
            if source not in checked and not (is_own and state.plan.has_queue) and _has_rows(config):
                checked.add(source)
                with contextlib.chdir(state.plan.directory), importing_from(roots if is_own else []):
                    self._require_unchanged(seen)
        for config, seen in found:  # for data that has moved, and for a sweep that has no records
            self._remember(config, seen)

    def _require_same_targets(self, number: int, config: Config, task: Task) -> None:
        """An argument of the user's data may change what is validated, which only loading it shows."""
        plan, data = self._state.plan, task.data
        is_users_choice = config.trainer.monitor and not plan.monitor
        if not plan.needs_validation or is_users_choice or not isinstance(config.data, Target):
            return
        if isinstance(data, Dataset) and "val" in data.splits:
            # Seeds and folds may draw other rows, so each is compared with its like.
            path, targets = self._path(("val", *plan.slot(number)[1:])), _targets_digest(data.splits["val"])
            create_json(path, _Seen(trial=number, fingerprint=targets, tier=task.tier, stamp=""))
            if (first := _read(path)) and first["fingerprint"] != targets:
                raise InputError(
                    f"Its validation targets are not those of {trial_name(first['trial'])}, so their scores are not "
                    "comparable. Give all trials the same ones, or start a sweep whose trainer.monitor names a score "
                    "that you hold to be comparable, such as val/r2."
                )

    def _require_unchanged(self, seen: _Seen) -> None:
        config, folder = self._config(seen["trial"]), self._state.trial_folder(seen["trial"])
        try:
            with quietly(), tempfile.TemporaryDirectory() as scratch:
                if recorded_kind(seen["tier"], "").has_loaders:  # whose loaders only a Trainer can measure
                    fingerprint = assemble(config, Path(scratch), fresh=False).fingerprint
                else:
                    fingerprint = load_data(config, {"run:dir": str(folder)}).fingerprint()
        except InputError as error:
            raise InputError(f"{error}\n{_IF_MOVED}") from error
        if fingerprint != seen["fingerprint"]:
            raise _changed(seen, config)

    def _remember(self, config: Config, seen: _Seen) -> _Seen:
        """Returns the first that was seen under these settings."""
        if not _has_rows(config):
            return seen
        tree = config.tree()
        # The loss says whether targets are classes, and Lightning's loaders are known only by their length.
        settings = [tree["data"], tree["dtype"], tree["loss"].get("name"), tree["loss"].get("ignore_index")]
        if recorded_kind(seen["tier"], "").has_loaders:
            engine = {key: value for key, value in engine_keys(config).items() if key != "threads"}
            settings += [tree["model"], tree["seed"], tree["trainer"], engine]
        for path in (self._path(settings), *([self._path(files)] if (files := data_paths(config)) else [])):
            if not _read(path):
                create_json(path, seen)
        return _read(self._path(settings)) or seen

    def _config(self, number: int) -> Config:
        point = self._state.point_at(number)
        if point is None:
            raise InputError(f"{self._state.folder / '.points'} has lost a file. Restore it from a copy.")
        return config_at(self._state.plan, point, number)

    def _path(self, key: Any) -> Path:
        return self._folder / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.json"


def _changed(seen: _Seen, config: Config) -> InputError:
    unseeded = " A data function must give the same rows at every call." if isinstance(config.data, Target) else ""
    return InputError(
        f"The data is not what {trial_name(seen['trial'])} began with, and a sweep's trials must stay comparable. "
        f"Put it back, or start another sweep. {_IF_MOVED}{unseeded}"
    )


def _source(config: Config) -> str:
    return str(config.data) if isinstance(config.data, Target) else config.data.name


def _has_rows(config: Config) -> bool:
    """False for rollouts, and for data that is told its run's folder and so is that run's own."""
    return has_rows(config) and "${run:dir}" not in str(config.tree()["data"])


def _targets_digest(split: Split) -> str:
    """Of the length and a spread of rows: few where each may be slow to load."""
    rows = np.linspace(0, len(split) - 1, min(len(split), 16 if isinstance(split, SampleSplit) else 512), dtype=int)
    digest = hashlib.sha256(str(len(split)).encode())
    for row in rows[:, None]:
        for name, array in split.take(row, Key(0, "val", 0, 0)).items():
            if is_target(name):
                digest.update(array.astype(np.float32).tobytes())
    return digest.hexdigest()


def _read(path: Path) -> _Seen | None:
    with contextlib.suppress(OSError, ValueError, RecursionError):
        seen = json.loads(read_regular(path))
        return seen if conforms(seen, _Seen) else None
    return None


def _stamp(config: Config) -> str:
    """Changes when a file is written, and when a folder or one directly in it gains or loses a file."""
    stats = []
    for path in data_paths(config).values():
        with contextlib.suppress(OSError):
            stats.append(os.stat(path))
            with os.scandir(path) as entries:
                stats += [entry.stat() for entry in itertools.islice(entries, _STAMPED_ENTRIES)]
    return hashlib.sha256(repr([(each.st_size, each.st_ctime_ns) for each in stats]).encode()).hexdigest()
