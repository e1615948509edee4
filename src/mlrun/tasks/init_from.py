"""Starting a run from weights that were trained elsewhere."""

import hashlib
import itertools
import json
import logging
import os
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np

from mlrun import nn
from mlrun.data.arrays import read_npz
from mlrun.data.decoding import reading
from mlrun.data.listing import some
from mlrun.files import to_json
from mlrun.graph import Arrays, State
from mlrun.optim.update import scored_weights
from mlrun.runs.checkpoint import read_weights
from mlrun.runs.checkpoints import Checkpoints
from mlrun.runs.run import find_run
from mlrun.settings import SettingError

log = logging.getLogger(__name__)


def weights_file(reference: str, runs_dir: Path) -> Path:
    """A file as it is named, or a run's best checkpoint."""
    if os.path.isfile(reference):
        return Path(reference)
    if Path(reference).suffix in (".safetensors", ".npz"):
        raise SettingError("trainer.init_from", f"names {reference}, which does not exist. Check the path.")
    checkpoints = Checkpoints(find_run(reference, runs_dir).dir)
    return checkpoints.best if checkpoints.best.exists() else checkpoints.last


def weights_checksum(path: str | None) -> str | None:
    if path is None:
        return None
    with reading(Path(path)), open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def transplant(weights: State, path: Path, skip: Sequence[str], module: Any = None) -> State:
    """The weights of `module` with those of the file in their place. All that is not skipped must fit."""
    stored, initial = _read(path), {name.removeprefix("model/"): array for name, array in weights.items()}
    ties = [] if module is None else tied_names(module)
    names = list(dict.fromkeys([*initial, *stored, *itertools.chain(*ties)]))
    for pattern in skip:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise SettingError("trainer.init_skip", f"has '{pattern}', which matches none of: {', '.join(names[:12])}.")
    skipped = {name for name in names if any(fnmatchcase(name, pattern) for pattern in skip)}
    stored = _as_tied({name: array for name, array in stored.items() if name not in skipped}, initial, ties)
    if extra := [name for name in stored if name.endswith("_extra_state") and name not in initial]:
        log.warning("trainer.init_from takes parameters and buffers, so %s starts afresh.", some(extra, 4))
    taken = [name for name in dict.fromkeys([*initial, *stored]) if name not in skipped and name not in extra]
    misfits = [f"{name} is {how}" for name in taken if (how := _misfit(initial.get(name), stored.get(name)))]
    if misfits:
        raise SettingError(
            "trainer.init_from",
            f"does not fit this model: {'; '.join(misfits[:4])}. To start those afresh, list them in "
            "trainer.init_skip (globs work).",
        )
    log.info("Starting from %s: %d of %d tensors.", path, len(taken), len(initial))
    return weights | {f"model/{name}": stored[name].astype(initial[name].dtype, copy=False) for name in taken}


def tied_names(module: Any) -> list[list[str]]:
    """The paths of each tensor that has more than one, in a module of any tier. A checkpoint has it once."""
    tensors = module._tensors() if isinstance(module, nn.Module) else module.state_dict(keep_vars=True).items()
    paths: dict[int, list[str]] = {}
    for path, tensor in list(tensors):
        if hasattr(tensor, "shape"):
            paths.setdefault(id(tensor), []).append(path)
    return [names for names in paths.values() if len(names) > 1]


def _as_tied(stored: Arrays, initial: Arrays, ties: Sequence[Sequence[str]]) -> Arrays:
    """A file may hold a tied tensor under any or all of its names. The result uses the names in `initial`."""
    stored = dict(stored)
    for names in ties:
        found = {name: stored.pop(name) for name in names if name in stored}
        if not found:
            continue
        first, array = next(iter(found.items()))
        for name, other in found.items():
            if other is not array and not np.array_equal(other, array):
                raise SettingError(
                    "trainer.init_from",
                    f"has different values for {first} and {name}, which this model ties. List the one to leave out "
                    "in trainer.init_skip.",
                )
        stored |= {name: array for name in names if name in initial}
    return stored


def _misfit(ours: np.ndarray | None, theirs: np.ndarray | None) -> str | None:
    if ours is None or theirs is None or ours.shape != theirs.shape:
        return f"{getattr(ours, 'shape', 'absent')} here and {getattr(theirs, 'shape', 'absent')} there"
    # A float may be rounded to the model's initial precision, but nothing else may be lost.
    if theirs.dtype.kind in "USOMm" or (theirs.dtype.kind == "c" and ours.dtype.kind != "c"):
        fits = False
    else:
        with np.errstate(all="ignore"):
            converted = theirs.astype(ours.dtype, copy=False)
            same_range = theirs.dtype == ours.dtype or np.array_equal(np.isfinite(converted), np.isfinite(theirs))
        fits = np.array_equal(converted, theirs) if ours.dtype.kind in "iub" else same_range
    return None if fits else f"{ours.dtype} here, which cannot hold the {theirs.dtype} values there"


def compare_data(path: Path, document: Mapping[str, Any]) -> None:
    """Weights of the right shape can still mean something else: other classes, or other columns."""
    try:
        theirs = json.loads((path.parent.with_name("data.json")).read_bytes())
    except (OSError, ValueError):  # not from a run
        return
    ours = json.loads(to_json(document))
    parts = {"classes": "classes", "preprocessing": "inputs, or their scaling,"}
    for key, what in parts.items():
        if isinstance(theirs, dict) and theirs.get(key) != ours[key]:
            log.warning("The %s differ from those that trainer.init_from was trained on.", what)


def _read(path: Path) -> Arrays:
    if path.suffix not in (".safetensors", ".npz"):
        raise SettingError("trainer.init_from", f"must be a run, or a .safetensors or .npz file, not {path.name}.")
    arrays = read_npz(path) if path.suffix == ".npz" else read_weights(path)
    if opaque := next((name for name, array in arrays.items() if array.dtype.name.startswith("void")), None):
        raise SettingError("trainer.init_from", f"has {opaque} in a dtype that .npz cannot name. Save a .safetensors.")
    return {name.removeprefix("model/"): array for name, array in (scored_weights(arrays) or arrays).items()}
