"""`mlrun eval`: a model's scores on the run's own splits, or on a new file."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from mlrun.checks.progress import quietly
from mlrun.config.schema import Target
from mlrun.errors import InputError, users_code
from mlrun.experiment.baseline import describe_answer, score_answer, score_answer_on
from mlrun.experiment.calibrating import coverage, evaluate_calibrated
from mlrun.inference.ensemble import Ensemble
from mlrun.inference.heads import warn_if_uncalibrated
from mlrun.inference.importance import THOROUGH, Effort, input_columns, permutation_importance
from mlrun.inference.outcomes import Outcomes
from mlrun.inference.overlap import warn_if_trained_on
from mlrun.inference.pooling import Group, pooled, score_decisions, score_rows
from mlrun.inference.splits import Scorable, baseline_answer, new_file, own_splits
from mlrun.nn.metrics import OF_DECISIONS
from mlrun.runs.evaluation import keep_outcomes
from mlrun.tasks.predictor import require_fit
from mlrun.tasks.saved_run import SavedRun
from mlrun.tasks.task import Task
from mlrun.training.engine import TaskSession
from mlrun.training.loop import state_of
from mlrun.training.sampled import Rows

_MOST_KEPT = 2**28  # outputs, of all the members


@dataclass
class Evaluation:
    engine: Any
    answer: str | None  # the baseline's, in words
    metrics: dict[str, float] = field(default_factory=dict)  # by names such as "val/loss"
    baseline: dict[str, float] = field(default_factory=dict)  # named as the metrics are
    outcomes: dict[str, Any] = field(default_factory=dict)  # what a report draws, by split, and any `importance`
    pooled: list[str] = field(default_factory=list)  # the splits in which members have different rows


def evaluate(
    load: Callable[[Sequence[str]], Ensemble],
    file: Path | None,
    splits: Sequence[str],
    settings: Sequence[str],
    threshold: float | None,
    importance: bool,
) -> tuple[Ensemble, Evaluation]:
    """What was scored, and how it did. `load` reads the model under overrides."""
    if file and splits:
        raise InputError("--split names a part of the run's own data, and a FILE is scored whole. Give one.")
    for key in (each.partition("=")[0].lstrip("+~") for each in settings):
        if key.partition(".")[0] not in ("engine", "data", "metrics") and key != "trainer.max_val_batches":
            raise InputError(f"{key} does not act on eval, which takes engine, data, metrics, trainer.max_val_batches.")
    reading = [each for each in settings if file and each.startswith("data")]
    model, effort = load([each for each in settings if each not in reading]), THOROUGH if importance else None
    if model.first.task_kind.computes_loss:
        model = model.alone_unless_asked("A LightningModule scores itself")
    if file:
        return model, _evaluate_file(model, file, reading, threshold, effort)
    found = evaluate_splits(model, splits, threshold, effort)
    if model.is_single and model.first.which == "best":
        keep_outcomes(model.first.run, model.first.checkpoint.step, found.outcomes)
    return model, found


def evaluate_splits(
    model: Ensemble, splits: Sequence[str] = (), threshold: float | None = None, importance: Effort | None = None
) -> Evaluation:
    """By default, whichever of val and test the run has. A member is scored only on its own rows of each."""
    _check(model, threshold, importance)
    has_own_data = isinstance(model.first.config.data, Target)  # whose test rows, too, may follow the seed
    with model.first.importing_code(prefer_originals=has_own_data):
        members = _for_each(model, lambda member: own_splits(member, splits))
        return _evaluate(model, members, () if has_own_data else ("test",), threshold, importance)


def _evaluate_file(
    model: Ensemble, path: Path, settings: Sequence[str], threshold: float | None, importance: Effort | None
) -> Evaluation:
    """Its scores are named as those of a test split."""
    _check(model, threshold, importance)
    with model.first.importing_code():
        members = _for_each(model, lambda member: new_file(member, path, settings))
        warn_if_trained_on(model, path, members[0]["test"].rows)
        return _evaluate(model, members, ("test",), threshold, importance)


def _check(model: Ensemble, threshold: float | None, importance: Effort | None) -> None:
    model.first.require_inputs("score")
    model.check_threshold(threshold)
    warn_if_uncalibrated(model.first)
    if importance:
        input_columns(model.first)


def _for_each(model: Ensemble, prepare: Callable[[SavedRun], dict[str, Scorable]]) -> list[dict[str, Scorable]]:
    first = prepare(model.first)
    with quietly():  # the first has said what there is to say of the data
        return [first, *map(prepare, model.members[1:])]


def _evaluate(
    model: Ensemble,
    members: list[dict[str, Scorable]],
    shared: Sequence[str],
    threshold: float | None,
    importance: Effort | None,
) -> Evaluation:
    """The `shared` splits have the same rows in every member, however each has prepared them."""
    first, tasks = model.first, [each.task for each in members[0].values()]
    answer = baseline_answer(first, tasks[-1])
    words = None if answer is None else describe_answer(answer, first.dataset(), first.config.loss)
    found = Evaluation(tasks[0].engine, words)
    groups = {name: _groups(model, [each[name] for each in members], name in shared) for name in members[0]}
    with users_code("Scoring failed"):
        for name, scorable in members[0].items():
            outcomes = Outcomes([] if first.data_kind == "text" else model.heads, first.ignore_index)
            if model.is_single:
                scores, baseline = _score_run(model, scorable, answer, outcomes, threshold)
            else:
                scores, baseline = _score_members(model.for_split(name), groups[name], answer, outcomes, threshold)
            if name == "val":  # the quantiles were calibrated to cover these very rows
                scores.pop("coverage", None)
            if threshold is not None:  # the baseline decides without one
                baseline = {key: value for key, value in baseline.items() if not key.startswith(OF_DECISIONS)}
            found.metrics |= {f"{name}/{key}": value for key, value in scores.items()}
            found.baseline |= {f"{name}/{key}": value for key, value in baseline.items()}
            found.outcomes |= outcomes.documents(name)
            found.pooled += [name] if len(groups[name]) > 1 else []
        if importance:
            name = next(name for name in ("test", "val", "train") if name in groups)
            measured = permutation_importance(model.for_split(name), groups[name], importance, threshold)
            found.outcomes["importance"] = measured | {"split": name}
    return found


def _groups(model: Ensemble, members: Sequence[Scorable], shared: bool) -> list[Group]:
    """The members that have the same rows."""
    groups: dict[str | None, Group] = {}
    for place, (member, scorable) in enumerate(zip(model.members, members, strict=True)):
        groups.setdefault(None if shared else member.run.record.fingerprint, {})[place] = scorable
    return list(groups.values())


def _score_run(
    model: Ensemble, scorable: Scorable, answer: np.ndarray | None, outcomes: Outcomes, threshold: float | None
) -> tuple[dict[str, float], dict[str, float]]:
    """The scores and the baseline's. Unless there is a threshold, no more than a microbatch's outputs are held."""
    (task, split), kept = scorable, _Kept()
    readers = [outcomes.add, *([] if threshold is None else [kept.add])]
    with _opened(model.first, task) as session:
        scores = evaluate_calibrated(task, session, split, model.heads[0].calibration, None, *readers)
    if threshold is not None:
        scores |= score_decisions(model, kept.rows(), threshold)
    return scores, score_answer(answer, task, split)


def _score_members(
    model: Ensemble, groups: list[Group], answer: np.ndarray | None, outcomes: Outcomes, threshold: float | None
) -> tuple[dict[str, float], dict[str, float]]:
    def rows_of(place: int, scorable: Scorable) -> Rows:
        kept = _Kept(len(model.members))
        with _opened(model.members[place], scorable.task) as session:
            evaluate_calibrated(scorable.task, session, scorable.split, {}, None, kept.add)
        return kept.rows()

    task = groups[0][0].task
    rows = pooled(model, [{place: rows_of(place, each) for place, each in group.items()} for group in groups])
    outcomes.add(rows)
    scores = score_rows(model, task, rows, threshold) | coverage(task, {}, rows)
    return scores, {} if answer is None else score_answer_on(answer, task, rows.y, rows.w)


@contextlib.contextmanager
def _opened(saved: SavedRun, task: Task) -> Iterator[TaskSession]:
    state = state_of(saved.checkpoint)
    require_fit({name: each for name, each in task.state.items() if name.startswith("model/")}, state, saved)
    with task.open(state) as session:
        yield session


class _Kept:
    """All the rows of a split, for one of so many `members`."""

    def __init__(self, members: int = 1) -> None:
        self._parts, self._room = list[Rows](), _MOST_KEPT // members

    def add(self, rows: Rows) -> None:
        self._room -= rows.output.size
        if self._room < 0:
            raise InputError(
                f"An ensemble or a threshold is scored on up to {_MOST_KEPT:,} outputs at once, and these are more. "
                "Score a smaller file."
            )
        self._parts.append(Rows(*map(np.array, rows)))

    def rows(self) -> Rows:
        if len({part.output.shape[1:] for part in self._parts}) != 1:
            raise InputError(
                "An ensemble or a threshold is scored from outputs of one shape that line up with a y, and this model "
                "has none. Score it without --threshold, and with --no-ensemble."
            )
        return Rows(*map(np.concatenate, zip(*self._parts, strict=True)))
