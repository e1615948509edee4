"""`mlrun eval`: a checkpoint's scores on the run's own splits, or on a new file."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mlrun.config.recorded import read_config
from mlrun.config.schema import Config, Target
from mlrun.data.dataset import DataRequest, Dataset, Split
from mlrun.data.holdout import DataSettings
from mlrun.data.keys import Key
from mlrun.engines.torch.engine import TorchEngine
from mlrun.errors import InputError, suggest, users_code
from mlrun.experiment.baseline import describe_answer, fit_answer, score_answer
from mlrun.graph import Arrays
from mlrun.inference.labelled import read_labelled
from mlrun.inference.outcomes import Outcomes
from mlrun.settings import SettingError
from mlrun.tasks.assemble import assemble
from mlrun.tasks.loading import load_data
from mlrun.tasks.predictor import require_fit
from mlrun.tasks.saved_run import SavedRun
from mlrun.tasks.task import Task
from mlrun.training.loop import state_of

log = logging.getLogger(__name__)


class Evaluation(NamedTuple):
    engine: Any
    metrics: dict[str, float]  # by names such as "val/loss"
    outcomes: dict[str, Any]  # for each split, what a report draws
    baseline: dict[str, float]  # named as the metrics are
    answer: str | None = None  # the baseline's, in words


def check_overrides(overrides: Sequence[str]) -> None:
    for key in (each.partition("=")[0].lstrip("+~") for each in overrides):
        if key.partition(".")[0] not in ("engine", "data", "metrics") and key != "trainer.max_val_batches":
            raise InputError(f"{key} does not act on eval, which takes engine, data, metrics, trainer.max_val_batches.")


def evaluate_splits(saved: SavedRun, splits: Sequence[str] = ()) -> Evaluation:
    """By default, whichever of val and test the run has."""
    saved.require_inputs("score")
    with saved.importing_code(prefer_originals=isinstance(saved.config.data, Target)):
        task = _assemble(saved, saved.config)
        if task.fingerprint != saved.run.record.fingerprint:
            raise InputError(
                f"The data is not what {saved.run.id} was trained on, so its splits are gone. Give the old data as "
                "data.path=..., or score the new as `mlrun eval RUN FILE`."
            )
        held_out = task.loop_settings.scored_splits
        for split in splits:
            if split not in ("train", *held_out):
                hint = suggest(split, ["train", *held_out], "splits")
                raise InputError(f"--split: {saved.run.id} has no split '{split}'. {hint}")
        splits = list(dict.fromkeys(splits or held_out or ["train"]))
        found = _score(saved, task, {split: split for split in splits if split != "train"})
        if "train" in splits:
            data = task.data
            if not isinstance(data, Dataset):
                raise InputError("The model's own training loader cannot be scored. Use --split val or test.")
            again = _score_rows(saved, saved.config, data, data.splits["train"], "train")
            metrics, outcomes = again.metrics | found.metrics, again.outcomes | found.outcomes
            found = Evaluation(found.engine, metrics, outcomes, again.baseline | found.baseline, again.answer)
        return found


def evaluate_file(saved: SavedRun, path: Path, settings: Sequence[str] = ()) -> Evaluation:
    """Its scores are named as those of a test split."""
    saved.require_inputs("score")
    if not saved.described["arrays"]:
        raise InputError("This model reads its own data, so mlrun cannot give it a file. Score a --split.")
    split, config = read_labelled(saved, path, settings), saved.config
    with saved.importing_code():
        data = saved.dataset(_Repeated(split, config.trainer.batch_size or 2))
        if getattr(config.loss, "class_weights", None) == "balanced":
            config = _with_training_weights(saved)
        return _score_rows(saved, config, data, split, "test")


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
    config, weights = saved.config, None
    loss: Any = config.loss
    if recorded := saved.statistics.get("class_weights"):
        return dataclasses.replace(config, loss=dataclasses.replace(loss, class_weights=tuple(recorded)))
    try:  # an older run has not recorded them
        data = load_data(config, {"run:dir": str(saved.run.dir)})
        weights = tuple(loss.weights(data)) if data.fingerprint() == saved.run.record.fingerprint else None
    except InputError:
        pass
    if weights is None:
        log.warning("The training data is gone or changed, so this loss is without its balanced class weights.")
    return dataclasses.replace(config, loss=dataclasses.replace(loss, class_weights=weights))


def _score_rows(saved: SavedRun, config: Config, data: Dataset, split: Split, name: str) -> Evaluation:
    """As a validation split, so that the rows are not augmented."""
    given = _Given(data=dataclasses.replace(data, splits={"train": data.splits["train"], "val": split}))
    trainer = dataclasses.replace(config.trainer, max_val_batches=None)
    return _score(saved, _assemble(saved, dataclasses.replace(config, data=given, trainer=trainer)), {"val": name})


def _assemble(saved: SavedRun, config: Config) -> Task:
    engine = config.engine
    if isinstance(engine, TorchEngine):
        engine = dataclasses.replace(engine, devices=1, num_nodes=1, callbacks=(), compile=False)
        if engine.accelerator == read_config(saved.run.dir).get("engine.accelerator"):  # and so not asked for now
            engine = _on_this_machine(engine)
    return assemble(dataclasses.replace(config, engine=engine), saved.run.dir, fresh=False)


def _on_this_machine(engine: TorchEngine) -> TorchEngine:
    try:
        return engine.resolved()
    except SettingError:
        log.warning("This machine has no %s device, so it scores on the CPU in full precision.", engine.accelerator)
        return dataclasses.replace(engine, accelerator="cpu", precision=None)


def _score(saved: SavedRun, task: Task, names: dict[str, str]) -> Evaluation:
    """`names` gives each split to score the name that it is reported under."""
    answer = _baseline_answer(saved, task)
    words = None if answer is None else describe_answer(answer, saved.dataset())
    found = Evaluation(task.engine, {}, {}, {}, words)
    if not names:
        return found
    state = state_of(saved.checkpoint)
    require_fit({name: each for name, each in task.state.items() if name.startswith("model/")}, state, saved)
    with users_code("Scoring failed"), task.open(state) as session:
        for split, name in names.items():
            outcomes = Outcomes(saved)
            _warn_if_partial(task, split)
            scores = task.evaluate(session, split, watch=outcomes.watch)
            if drawn := outcomes.document():
                found.outcomes[name] = drawn
            found.metrics.update({f"{name}/{key}": value for key, value in scores.items()})
            baseline = score_answer(answer, task, split)
            found.baseline.update({f"{name}/{key}": value for key, value in baseline.items()})
    return found


def _baseline_answer(saved: SavedRun, task: Task) -> np.ndarray | None:
    if "answer" in saved.statistics:
        return np.array(saved.statistics["answer"])
    return None if isinstance(task.config.data, _Given) else fit_answer(task.data)


def _warn_if_partial(task: Task, split: str) -> None:
    rows, limit = task.scored_rows(split), task.config.trainer.max_val_batches
    if rows is not None and isinstance(task.data, Dataset) and len(rows) < len(task.data.splits[split]):
        log.warning("As in training, val is %d batches. trainer.max_val_batches=null scores all of it.", limit)
