"""Starting a run from weights that were trained elsewhere."""

import json
import logging
import os
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from mlrun.data.arrays import read_npz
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


def transplant(weights: State, path: Path, skip: Sequence[str]) -> State:
    """The model's weights with those of the file in their place. All that is not skipped must fit."""
    stored, own = _read(path), {name.removeprefix("model/"): array for name, array in weights.items()}
    names = list(dict.fromkeys([*own, *stored]))
    for pattern in skip:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise SettingError("trainer.init_skip", f"has '{pattern}', which matches none of: {', '.join(names[:12])}.")
    taken = [name for name in names if not any(fnmatchcase(name, pattern) for pattern in skip)]
    shapes = {name: [getattr(side.get(name), "shape", "absent") for side in (own, stored)] for name in taken}
    misfits = [name for name, (ours, theirs) in shapes.items() if ours != theirs]
    if misfits:
        listed = "; ".join(f"{name} is {shapes[name][0]} here and {shapes[name][1]} there" for name in misfits[:4])
        raise SettingError(
            "trainer.init_from",
            f"does not fit this model: {listed}. To start those afresh, list them in trainer.init_skip (globs work).",
        )
    log.info("Starting from %s: %d of %d tensors.", path, len(taken), len(own))
    return weights | {f"model/{name}": stored[name].astype(own[name].dtype) for name in taken}


def compare_data(path: Path, document: Mapping[str, Any]) -> None:
    """Weights of the right shape can still mean something else: other classes, or other columns."""
    try:
        theirs = json.loads((path.parent.with_name("data.json")).read_bytes())
    except (OSError, ValueError):  # not from a run
        return
    ours = json.loads(to_json(document))
    parts = {"classes": "classes", "preprocessing": "inputs, or their scaling,"}
    for key, what in parts.items() if isinstance(theirs, dict) else ():
        if theirs.get(key) != ours[key]:
            log.warning("The %s differ from those that trainer.init_from was trained on.", what)


def _read(path: Path) -> Arrays:
    if path.suffix not in (".safetensors", ".npz"):
        raise SettingError("trainer.init_from", f"must be a run, or a .safetensors or .npz file, not {path.name}.")
    arrays = read_npz(path) if path.suffix == ".npz" else read_weights(path)
    return {name.removeprefix("model/"): array for name, array in (scored_weights(arrays) or arrays).items()}
