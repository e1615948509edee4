"""What a run folder keeps of a trained model: its config, its code, its weights and a description of its data."""

import contextlib
import dataclasses
import json
import logging
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlrun.config.schema import Config, load_config
from mlrun.config.user_code import importing_from
from mlrun.data.dataset import ArraySplit, Dataset, Split
from mlrun.errors import InputError
from mlrun.files import same_bytes
from mlrun.graph import Arrays
from mlrun.optim.update import EMA
from mlrun.runs.checkpoint import Checkpoint, DamagedCheckpoint, read_checkpoint
from mlrun.runs.checkpoints import Checkpoints
from mlrun.runs.description import read_description
from mlrun.runs.lazy import LazyArray
from mlrun.runs.run import Run
from mlrun.tasks.kinds import Kind, recorded_kind
from mlrun.tasks.task import Unsupported

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SavedRun:
    run: Run
    config: Config
    described: dict[str, Any]  # data.json
    checkpoint: Checkpoint
    which: str  # best or last

    @property
    def preprocessing(self) -> dict[str, Any]:
        return self.described["preprocessing"]

    @property
    def data_kind(self) -> str:
        return self.preprocessing.get("kind", "arrays")

    @property
    def task_kind(self) -> Kind:
        return recorded_kind(self.run.record.tier, self.run.record.data)

    @property
    def classes(self) -> tuple[Any, ...]:
        return tuple(self.described["classes"])

    @property
    def statistics(self) -> dict[str, Any]:
        """Of the training data: the baseline's `answer`, `class_weights` and the ranges of the `inputs`, if known."""
        try:
            return dict(json.loads(self.run.record.statistics))
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"{self.run.dir / 'run.json'} is damaged. Restore it from a copy.") from error

    @property
    def ignore_index(self) -> int | None:
        """The target that counts in no score."""
        return getattr(self.config.loss, "ignore_index", None)

    def zeros(self, part: str, rows: int) -> Arrays:
        """A batch's arrays for `x` or `y`."""
        specs = {name: spec for name, spec in self.described["arrays"].items() if name.partition("/")[0] == part}
        return {name: np.zeros((rows, *spec["shape"]), spec["dtype"]) for name, spec in specs.items()}

    def dataset(self, split: Split | None = None) -> Dataset:
        """The run's data as far as the folder describes it, with `split` or else zeros as its training rows."""
        split = split or ArraySplit(self.zeros("x", 1) | self.zeros("y", 1), self.config.dtype)
        decode, task, positive = None, self.described["task"], self.described.get("positive")
        if "std" in self.preprocessing.get("target", ()):
            from mlrun.data.table.preprocessor import Preprocessor

            decode = Preprocessor(self.preprocessing).decode
        how = self.described.get("split", {})
        return Dataset({"train": split}, task, self.classes, self.preprocessing, decode, positive, how)

    def require_inputs(self, doing: str) -> None:
        if reason := self.task_kind.cannot_predict:
            raise Unsupported(f"{self.run.id} {reason.format(doing=doing)}")

    @contextlib.contextmanager
    def importing_code(self, prefer_originals: bool = False) -> Iterator[None]:
        """Imports come from the run's code/, even where this process has loaded a module of the same name.

        Data modules often read what lies beside them, so those may prefer the originals while they are unchanged.
        """
        if not self.config.uses_user_code:
            yield
            return
        copy, code = self.run.dir / "code", self.run.record.code
        files, originals = code["files"], [Path(root) for root in code["roots"]]
        unchanged = prefer_originals and all(same_bytes(copy / name, Path(path)) for name, path in files.items())
        packages = {Path(name).parts[0].removesuffix(".py") for name in files} - {"__main__"}
        hidden = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] in packages}
        try:
            with importing_from([*originals, copy] if unchanged else [copy, *originals]):
                yield
        finally:
            sys.modules.update(hidden)


def read_saved(run: Run, which: str = "best", overrides: Sequence[str] = ()) -> SavedRun:
    if which not in ("best", "last"):
        raise InputError(f"The checkpoint must be best or last, not {which!r}.")
    if not run.record.checkpointed:
        raise Unsupported(
            f"{run.id} ran a command, so its model is the script's own. See what that saved in {run.dir}."
        )
    if not (run.dir / "config.yaml").is_file():
        raise InputError(f"{run.dir} has lost its config.yaml. Restore it from a copy.")
    run.record.require_intact(run.dir)
    config = dataclasses.replace(load_config(str(run.dir / "config.yaml"), overrides)[0], trackers=())
    checkpoints = Checkpoints(run.dir)
    if which == "best" and run.best is None and not checkpoints.best.exists():
        log.warning("%s has no best checkpoint yet, so this is its last.", run.id)
        which = "last"
    try:
        checkpoint = _without_slots(getattr(checkpoints, which))
    except DamagedCheckpoint as damage:
        other = "last" if which == "best" else "best"
        raise InputError(f"{damage} Restore it from a copy, or try --checkpoint {other}.") from damage
    if run.status != "completed":
        log.warning("%s is %s; these are its weights at step %d.", run.id, run.status, checkpoint.step)
    return SavedRun(run, config, _described(run), checkpoint, which)


def _without_slots(path: Path) -> Checkpoint:
    """The optimizer's state is verified, but only training needs it, so zeros that take no room stand for it."""
    checkpoint = read_checkpoint(path, lazy=lambda name: name.startswith("optimizer/") and not name.startswith(EMA))
    for name, array in checkpoint.arrays.items():
        if isinstance(array, LazyArray):
            checkpoint.arrays[name] = np.broadcast_to(np.zeros((), array.dtype), array.shape)
    return checkpoint


def _described(run: Run) -> dict[str, Any]:
    blank: dict[str, Any] = {"arrays": {}, "task": None, "classes": [], "preprocessing": {}}
    try:
        described = blank | read_description(run)
        for spec in described["arrays"].values():
            np.empty((0, *spec["shape"]), spec["dtype"])
        return described | {"classes": list(described["classes"]), "preprocessing": dict(described["preprocessing"])}
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise InputError(f"{run.dir / 'data.json'} is damaged. Restore it from a copy.") from error
