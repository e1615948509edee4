"""Refusing an output that would replace anything but an earlier result which no run depends on."""

import contextlib
import csv
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from mlrun.errors import InputError
from mlrun.files import read_regular
from mlrun.runs.record import PENDING, is_trial, read_record
from mlrun.runs.run import Run, list_runs

# What mlrun keeps in the folder of a run or a sweep. Other names there are free for the user's results.
_RESERVED_NAMES = {
    "run.json", "config.yaml", "data.json", "metrics.jsonl", "evaluation.json", "traceback.txt",
    "plan.json", "leaderboard.csv", "best.yaml", "checkpoints", "code", "logs", "lightning", "tensorboard", "wandb",
}  # fmt: skip
# The keys of a config, or of a sweep's plan, whose text may name something that training reads.
_READ = re.compile(r"(?!.*\.origins\.)(^|.*\.)(data|model|loss|metrics|init_from|values)(\.|$)")
_VARIABLE = re.compile(r"\$\{oc\.env:(\w+)[^}]*\}")


def require_safe_output(
    out: Path, inputs: Iterable[Path], runs: Iterable[Run], runs_dir: Path, is_result: Callable[[Path], bool]
) -> None:
    """`inputs` and `runs` are what the command reads. The other runs in `runs_dir`, and beside those, count too."""
    real = Path(os.path.realpath(out))  # as it will be once missing folders are made, as in new/../data.csv
    # Writing replaces a link rather than what it points to, so both places matter.
    for path in dict.fromkeys([Path(os.path.realpath(out.parent), out.name), real]):
        if folder := owning_run(path):
            raise InputError(f"--out: {out} is among the files that {folder.name} keeps. Choose another name.")
    if not os.path.isfile(real):
        return
    if any(_same(real, each) for each in inputs):
        raise InputError(f"--out: {out} is read by this command, and would be lost. Choose another name.")
    for run in _runs_around(list(runs), [runs_dir, real.parent / "runs"]):
        if use := _use_of(real, run):
            raise InputError(f"--out: {out} is {use}, and would be lost. Choose another name.")
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, RecursionError, csv.Error):
        if not real.stat().st_size or is_result(real):
            return
    raise InputError(f"--out: {out} is no earlier result of this kind, and would be lost. Remove it, or name another.")


def require_unused(folders: Sequence[Path], runs_dir: Path) -> None:
    """Refuses to remove run folders that hold the data or the starting weights of a run that stays."""
    from mlrun.config.interpolation import leaves

    going = [Path(os.path.realpath(folder)) for folder in folders if not folder.is_symlink()]
    for run in _runs_around([], [runs_dir, *(folder.parent for folder in folders)]):
        if run.dir.resolve() in going:
            continue
        for key, value in leaves(_settings_of(run)):
            if not isinstance(value, str) or "\0" in value or not (_READ.match(key) or key.startswith("weights.")):
                continue
            path = Path(os.path.realpath(_expanded(value)))
            if "/" in _expanded(value) and any(map(path.is_relative_to, going)) and os.path.exists(path):
                raise InputError(f"{path} is an input of {run.id}, and would be lost. Move it, or remove that run too.")


def owning_run(path: Path) -> Path | None:
    """The folder of the run or sweep that has, or will have, a file of its own at this absolute path."""
    for folder in path.parents:
        if folder.name in (PENDING, ".slurm"):
            return folder.parent
        if not os.path.isfile(folder / "run.json"):
            continue
        name = path.relative_to(folder).parts[0].lower()
        try:
            # What is older than the run's last sign of life came from the run, such as from the user's own code.
            if _modified(path) < read_record(folder).heartbeat or name in _RESERVED_NAMES or name.startswith("."):
                return folder
        except InputError:
            if name in _RESERVED_NAMES and any(os.path.exists(folder / each) for each in ("checkpoints", "plan.json")):
                return folder
    return None


def _runs_around(runs: list[Run], places: list[Path]) -> Iterator[Run]:
    yield from runs
    for run in runs:
        places.append(run.dir.parent.parent if is_trial(run.dir) else run.dir.parent)
    for place in dict.fromkeys(map(os.path.realpath, places)):
        with contextlib.suppress(InputError):
            yield from list_runs(Path(place))[0]


def _use_of(file: Path, run: Run) -> str | None:
    """What the file is to the run, if it is anything."""
    from mlrun.config.interpolation import leaves

    tree = _settings_of(run)
    roots = [*map(Path, run.record.code["roots"]), Path.cwd()]
    for key, value in leaves(tree):
        if isinstance(value, str) and value and _READ.match(key) and _names(value, file, roots, run):
            return f"an input of {run.id}" + ("" if run.record.is_sweep else f" ({key})")
    quoted = re.compile(rb"""["'/]%s["']""" % re.escape(os.fsencode(file.name)))
    for module in (run.dir / "code").rglob("*.py"):
        with contextlib.suppress(OSError):
            if quoted.search(read_regular(module)):
                return f"named in the code of {run.id} ({module.name})"
    return None


def _settings_of(run: Run) -> Any:
    from mlrun.config.files import read_tree

    with contextlib.suppress(InputError, OSError, ValueError, RecursionError):
        if run.record.is_sweep:
            return json.loads(read_regular(run.dir / "plan.json"))
        if recorded := run.record.settings:
            return json.loads(recorded)
        for folder in (run.dir, run.dir.parent / ".slurm" / run.id):  # the second has that of a queued job
            if os.path.isfile(folder / "config.yaml"):
                return read_tree(folder / "config.yaml")
    return {}


def _names(text: str, file: Path, roots: list[Path], run: Run) -> bool:
    """Whether a setting's text is the file's path, a glob that matches it, or a folder that held it at the launch."""
    if "\0" in text:
        return False
    text = _expanded(text)
    paths = [root / text for root in roots]
    if any(_same(file, path) or fnmatchcase(str(file), os.path.normpath(path)) for path in paths):
        return True
    if not any(map(os.path.exists, paths)):  # the project has moved since
        return os.path.basename(text) == file.name
    # The project's own folder also holds earlier results, which are there to be replaced.
    project = [Path(os.path.realpath(each)) for each in (run.dir, roots[0])]
    folders = [folder for folder in file.parents if not any(each.is_relative_to(folder) for each in project)]
    return _modified(file) < run.record.created and any(_same(each, path) for each in folders for path in paths)


def _expanded(text: str) -> str:
    return os.path.expanduser(_VARIABLE.sub(lambda match: os.environ.get(match[1], match[0]), text))


def _same(one: Path, other: Path) -> bool:
    try:
        return os.path.samefile(one, other)
    except (OSError, ValueError):
        return False


def _modified(path: Path) -> float:
    return os.path.getmtime(path) if os.path.isfile(path) else float("inf")
