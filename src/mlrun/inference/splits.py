"""A stored run assembled again to score some rows: its own splits, or a new file. Use it in `importing_code`."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlrun.config.interpolation import deferred, fill_in
from mlrun.config.recorded import read_config
from mlrun.config.resolving import LATE
from mlrun.config.schema import Config, Target
from mlrun.data.dataset import DataRequest, Dataset, Split
from mlrun.data.holdout import DataSettings
from mlrun.data.keys import Key
from mlrun.engines.torch.engine import TorchEngine
from mlrun.errors import InputError, suggest
from mlrun.experiment.baseline import fit_answer
from mlrun.graph import Arrays
from mlrun.inference.labelled import read_labelled
from mlrun.settings import SettingError
from mlrun.tasks.assemble import assemble
from mlrun.tasks.loading import load_data
from mlrun.tasks.saved_run import SavedRun
from mlrun.tasks.task import Task

log = logging.getLogger(__name__)


class Scorable(NamedTuple):
    task: Task
    split: str  # as the task calls it

    @property
    def rows(self) -> Split | None:
        """None where the model reads its own data."""
        return self.task.data.splits[self.split] if isinstance(self.task.data, Dataset) else None


def own_splits(saved: SavedRun, splits: Sequence[str] = ()) -> dict[str, Scorable]:
    """By default, whichever of val and test the run has."""
    task = _assemble(saved, saved.config)
    if task.fingerprint != saved.run.record.fingerprint:
        raise InputError(
            f"The data is not what {saved.run.id} was trained on, so its splits are gone. Give the old data as "
            "data.path=..., or score the new as `mlrun eval RUN FILE`."
        )
    held_out, data = task.loop_settings.scored_splits, task.data
    for split in splits:
        if split not in ("train", *held_out):
            hint = suggest(split, ["train", *held_out], "splits")
            raise InputError(f"--split: {saved.run.id} has no split '{split}'. {hint}")
    splits = splits or held_out or ["train"]
    found = {split: Scorable(task, split) for split in splits if split != "train"}
    if "val" in found:
        _warn_if_partial(task)
    if "train" not in splits:
        return found
    if not isinstance(data, Dataset):
        raise InputError("The model's own training loader cannot be scored. Use --split val or test.")
    return {"train": _as_validation(saved, saved.config, data, data.splits["train"])} | found


def new_file(saved: SavedRun, path: Path, settings: Sequence[str] = ()) -> dict[str, Scorable]:
    """Its scores are named as those of a test split."""
    if not saved.described["arrays"]:
        raise InputError("This model reads its own data, so mlrun cannot give it a file. Score a --split.")
    split, config = read_labelled(saved, path, settings), saved.config
    data = saved.dataset(_Repeated(split, config.trainer.batch_size or 2))
    if getattr(config.loss, "class_weights", None) == "balanced":
        config = _with_training_weights(saved)
    return {"test": _as_validation(saved, config, data, split)}


def baseline_answer(saved: SavedRun, task: Task) -> np.ndarray | None:
    if "answer" in saved.statistics:
        return np.array(saved.statistics["answer"])
    return None if isinstance(task.config.data, _Given) else fit_answer(task)


def training_data(saved: SavedRun) -> Dataset | None:
    """None if it is gone or has changed."""
    try:
        data = load_data(saved.config, {"run:dir": str(saved.run.dir)})
    except InputError:
        return None
    return data if data.fingerprint() == saved.run.record.fingerprint else None


@dataclass(frozen=True)
class _Repeated:
    """Stands in for the training rows, of which assembling takes a whole batch."""

    split: Split
    rows: int

    def __len__(self) -> int:
        return self.rows

    def take(self, rows: np.ndarray, key: Key) -> Arrays:
        return self.split.take(rows % len(self.split), key._replace(split="val"))

    def targets(self) -> np.ndarray:
        return self.split.targets()

    def digest(self) -> bytes:
        return self.split.digest()


@dataclass(frozen=True, kw_only=True)
class _Given(DataSettings):
    name = "given"
    data: Dataset

    def load(self, request: DataRequest) -> Dataset:
        has_labels = self.data.task != "regression" and "kind" not in self.data.preprocessing
        return dataclasses.replace(self.data, ignore_index=request.ignore_index) if has_labels else self.data


def _with_training_weights(saved: SavedRun) -> Config:
    """Balanced weights follow from the training rows, not from the file that is scored."""
    loss: Any = saved.config.loss
    weights = saved.statistics.get("class_weights")
    if not weights and (data := training_data(saved)):  # an older run has not recorded them
        weights = tuple(loss.weights(data))
    if not weights:
        log.warning("The training data is gone or changed, so this loss is without its balanced class weights.")
    loss = dataclasses.replace(loss, class_weights=tuple(weights) if weights else None)
    return dataclasses.replace(saved.config, loss=loss)


def _as_validation(saved: SavedRun, config: Config, data: Dataset, split: Split) -> Scorable:
    """As a validation split, so that the rows are not augmented."""
    given = _Given(data=dataclasses.replace(data, splits={"train": data.splits["train"], "val": split}))
    trainer = dataclasses.replace(config.trainer, max_val_batches=None)
    if isinstance(config.loss, Target):  # it keeps the run's length, which these rows would change
        record = saved.run.record
        lengths = {"run:total_steps": record.total_steps, "run:steps_per_epoch": record.steps_per_epoch}
        known = {name: deferred(name) for name in LATE} | lengths
        config = dataclasses.replace(config, loss=Target(fill_in(config.loss.keys, known, "loss")))
    return Scorable(_assemble(saved, dataclasses.replace(config, data=given, trainer=trainer)), "val")


def _assemble(saved: SavedRun, config: Config) -> Task:
    engine = config.engine
    if isinstance(engine, TorchEngine):
        engine = dataclasses.replace(engine, devices=1, num_nodes=1, callbacks=(), compile=False)
        if engine.accelerator == read_config(saved.run.dir).get("engine.accelerator"):  # and so not asked for now
            engine = _on_this_machine(engine)
    task = assemble(dataclasses.replace(config, engine=engine), saved.run.dir, fresh=False)
    return task.at_step(saved.checkpoint.step)


def _on_this_machine(engine: TorchEngine) -> TorchEngine:
    try:
        return engine.resolved()
    except SettingError:
        log.warning("This machine has no %s device, so it scores on the CPU in full precision.", engine.accelerator)
        return dataclasses.replace(engine, accelerator="cpu", precision=None)


def _warn_if_partial(task: Task) -> None:
    rows, limit = task.scored_rows("val"), task.config.trainer.max_val_batches
    if rows is not None and isinstance(task.data, Dataset) and len(rows) < len(task.data.splits["val"]):
        log.warning("As in training, val is %d batches. trainer.max_val_batches=null scores all of it.", limit)
