"""The baseline: what a model would score that ignores its inputs and answers as the training targets suggest.

For classes it answers their frequencies, and so predicts the most common one. For quantities it answers the mean,
or under `loss=quantile` the quantiles.
"""

import math
from typing import Any

import numpy as np

from mlrun.autograd import Tensor
from mlrun.autograd.context import FLOAT, setting
from mlrun.config.schema import Target
from mlrun.data.dataset import ArraySplit, Dataset, Split
from mlrun.data.keys import Key
from mlrun.data.listing import shown
from mlrun.data.text import Windows
from mlrun.data.user_datasets import SampleSplit
from mlrun.nn.metrics import per_target
from mlrun.tasks.task import Task
from mlrun.training.calibration import quantile
from mlrun.training.losses import levels_of
from mlrun.training.mixed import mixed_answer
from mlrun.training.terms import Weighted

# Of targets that are read or of logits that are made at once. Past it there is no baseline, which must stay cheap.
MAX_VALUES = 2**24


def fit_answer(task: Task) -> np.ndarray | None:
    """Each class's share of the training targets, or else each target's mean or quantiles."""
    data = task.data
    if not isinstance(data, Dataset) or data.task is None:
        return None
    train = data.splits["train"]
    if isinstance(train, Windows):
        counts = np.bincount(train.tokens[:: len(train.tokens) // MAX_VALUES + 1], minlength=len(data.classes))
    elif (targets := _targets(data, train, None)) is None:
        return None
    elif levels := levels_of(task.config.loss):
        columns = targets[0].reshape(len(targets[0]), -1).T
        return np.array([quantile(column, np.array(levels), targets[1]) for column in columns]).T.ravel()
    elif data.task == "mixed":
        return mixed_answer(data, *targets)
    elif not data.classes:
        return np.asarray(np.average(targets[0].astype(np.float64), 0, targets[1]))
    else:
        counts = _class_totals(data, *targets)
    return counts / counts.sum() if counts.any() else None


def describe_answer(answer: np.ndarray, data: Dataset, loss: object) -> str:
    if levels_of(loss):
        return "the training quantiles"
    if data.task == "mixed":
        return "each target's mean or most common class"
    if data.preprocessing.get("kind") == "text":
        return "the most common token"
    if data.classes:
        return f"the most common class, {shown(data.classes[int(answer.argmax())])}"
    return "the training mean" if data.task == "regression" else "each label's more common value"


def score_answer(answer: np.ndarray | None, task: Task, split: str) -> dict[str, float]:
    """The built-in loss and metrics of the run, over the rows of `split` that the model is scored on."""
    data = task.data
    if answer is None or not isinstance(data, Dataset) or task.metrics is None:
        return {}
    targets = _targets(data, data.splits[split], task.scored_rows(split))
    return {} if targets is None else score_answer_on(answer, task, *targets)


@np.errstate(all="ignore")
def score_answer_on(answer: np.ndarray, task: Task, y: np.ndarray, w: np.ndarray | None) -> dict[str, float]:
    data = task.data
    assert isinstance(data, Dataset)
    if data.classes:  # one row for each class stands for all of its targets
        totals = _class_totals(data, y, w)
        y, w = np.flatnonzero(totals), totals[totals > 0]
        if not len(y) or len(y) * len(answer) > MAX_VALUES:
            return {}
    elif answer.shape != y.shape[1:] and data.task != "mixed" and not levels_of(task.config.loss):
        return {}
    logits = _as_output(answer, task, data)
    output = np.broadcast_to(logits, (len(y), *logits.shape))
    loss = built_in_loss(task, data, output, y, w)
    scores = {} if loss is None else {"loss": loss}
    if data.decode:
        output, y = data.decode(output), data.decode(y)
    for metric in task.metrics or ():
        if metric.each:
            values = metric.each(output, y)
            mean = np.average(values, None, None if w is None else per_target(w, values))
            scores[metric.name] = float(metric.score(mean))
        elif metric.task and not metric.of_loss:
            scores[metric.name] = float(metric.score(output, y, w))
    return scores


def _as_output(answer: np.ndarray, task: Task, data: Dataset) -> np.ndarray:
    """The answer as the model would give it for one row."""
    if data.task in ("regression", "mixed"):
        return answer
    # What training never saw is rare rather than impossible, or one such target would make the loss infinite.
    rare = 0.5 / len(data.splits["train"]) if answer.all() else answer[answer > 0].min(initial=1) / 2
    if not data.classes:
        shares = np.where(answer == 0, rare, np.where(answer == 1, 1 - rare, answer))
        return np.log(shares / (1 - shares))
    logits = np.log(np.where(answer > 0, answer, rare))
    return np.diff(logits) if getattr(task.config.loss, "name", "") == "bce" else logits


def built_in_loss(task: Task, data: Dataset, output: np.ndarray, y: np.ndarray, w: Any) -> float | None:
    """The run's mean loss for these outputs, or None if the user's code computes it."""
    settings = task.config.loss
    if isinstance(settings, Target) or (loss := settings.per_example(data)) is None:
        return None
    with setting(FLOAT, np.dtype("float64")):
        found = loss(Tensor(np.array(output)), Tensor(y if data.classes else y.astype(np.float64)))
    losses = (found.losses if isinstance(found, Weighted) else found).data
    counts = found.counts.data if isinstance(found, Weighted) else np.ones(losses.shape)
    weights = 1 if w is None else per_target(w, losses)
    return float((losses * weights).sum() / (counts * weights).sum())


def _targets(data: Dataset, split: Split, rows: np.ndarray | None) -> tuple[np.ndarray, np.ndarray | None] | None:
    """The targets and any weights of these rows, or of all, where they are at hand."""
    if isinstance(split, Windows):
        rows = np.arange(len(split)) if rows is None else rows
        return None if len(rows) * split.context > MAX_VALUES else (split.take(rows, Key(0, "val", 0, 0))["y"], None)
    if isinstance(split, SampleSplit) and "_targets" not in vars(split):  # they would take an epoch to read
        return None
    w = None
    if isinstance(split, ArraySplit):
        if "y" not in split.arrays or len(split) * math.prod(split.arrays["y"].shape[1:]) > MAX_VALUES:
            return None
        if "w" in split.arrays:
            w = split.arrays["w"][slice(None) if split.rows is None else split.rows].astype(np.float64)
    y = split.targets()
    if data.classes and y.dtype.kind == "f" and (y != np.floor(y)).any():  # soft labels name no class
        return None
    if rows is not None:
        if len(y) != len(split):  # rows of different lengths, end to end
            return None
        y, w = y[rows], None if w is None else w[rows]
    return (y, w) if w is None or w.any() else None


def _class_totals(data: Dataset, y: np.ndarray, w: np.ndarray | None) -> np.ndarray:
    counted = (y >= 0) & (y < len(data.classes)) & (y != data.ignore_index)
    weights = None if w is None else per_target(w, y)[counted]
    return np.bincount(y[counted].astype(np.int64), weights, len(data.classes)).astype(np.float64)
