"""Calibrating a finished run on its validation rows: probabilities under class weights, and quantiles."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from mlrun.data.dataset import Dataset
from mlrun.nn.metrics import per_target
from mlrun.tasks.task import Task
from mlrun.training.calibration import Calibration, as_logits, covered, fit_logits, fit_quantiles, undoing_weights
from mlrun.training.engine import TaskSession
from mlrun.training.loop import Loop
from mlrun.training.losses import BinaryCrossEntropy, CrossEntropy, levels_of
from mlrun.training.sampled import Rows, Sample, watching
from mlrun.training.scores import Means

log = logging.getLogger(__name__)

# run.json has a calibration for the step of each checkpoint that was measured, and this one for any other.
PRIOR = "prior"
_MOST_VALUES, _MOST_CLASSES = 2**20, 1000  # of the outputs that are fitted on; a fit is cubic in the classes


def prior_for(task: Task) -> Calibration:
    """What follows from the class weights alone."""
    loss, data = task.config.loss, task.data
    if task.metrics is None or not isinstance(loss, CrossEntropy | BinaryCrossEntropy) or not isinstance(data, Dataset):
        return {}
    weights = loss.weights(data)
    return {} if weights is None else undoing_weights(weights)


def needs_calibration(task: Task) -> bool:
    data = task.data
    if task.metrics is None or not isinstance(data, Dataset) or "val" not in task.loop_settings.scored_splits:
        return False
    return len(levels_of(task.config.loss)) > 1 or (len(data.classes) <= _MOST_CLASSES and bool(prior_for(task)))


def calibrate(task: Task, session: TaskSession, loop: Loop, load: Callable[[str], None]) -> dict[str, Calibration]:
    """For run.json, by step. `load` gives the session the best or the last weights. It may raise ScoringInterrupted."""
    if not needs_calibration(task):
        return {}
    prior, best = prior_for(task), loop.progress.best
    found = {PRIOR: prior}
    checkpoints = {loop.progress.step: "last"} | ({best["step"]: "best"} if best else {})
    for step, which in checkpoints.items():
        load(which)
        rows = _validation_rows(task, session, loop)
        if rows is None or not rows.w.any() or not np.isfinite(rows.output).all():
            continue
        found[str(step)] = fit_logits(*rows, prior) if prior else fit_quantiles(*rows, levels_of(task.config.loss))
        if which == "best" and (before := coverage(task, {}, rows)):
            message = "Calibrated the quantiles on %s validation rows, of which their interval covered %.0f%% before."
            log.info(message, f"{len(rows.y):,}", 100 * before["coverage"])
    return found


def _validation_rows(task: Task, session: TaskSession, loop: Loop) -> Rows | None:
    """A sample of them. For classes, there is a row of logits for each target that counts."""
    data = task.data
    assert isinstance(data, Dataset)
    sample = Sample(max(1000, _MOST_VALUES // data.num_outputs))

    def keep(rows: Rows) -> None:
        if data.task == "regression":
            sample.add(*rows)
        elif (logits := as_logits(rows.output, rows.y.shape[1:], len(data.classes))) is not None:
            counted = rows.y != data.ignore_index
            sample.add(logits[counted], rows.y[counted].round().astype(np.int64), per_target(rows.w, rows.y)[counted])

    task.evaluate(session, "val", loop, watching(keep))
    return Rows(*sample.columns()) if sample.seen else None


def coverage(task: Task, calibration: Calibration, rows: Rows) -> dict[str, float]:
    """The share of the targets within the widest interval, where the loss gives one."""
    loss: Any = task.config.loss
    if len(getattr(loss, "quantiles", ())) < 2 or not rows.w.any():
        return {}
    inside = covered(rows.output, rows.y, loss.quantiles, levels_of(loss), calibration)
    return {"coverage": float(np.average(inside, weights=rows.w))}


def evaluate_calibrated(
    task: Task,
    session: TaskSession,
    split: str,
    calibration: Calibration,
    loop: Loop | None = None,
    *readers: Callable[[Rows], object],
) -> dict[str, float]:
    """As Task.evaluate, and with any `coverage`. The `readers` are shown the rows."""
    means = Means()

    def cover(rows: Rows) -> None:
        for name, share in coverage(task, calibration, rows).items():
            means.add(name, share * rows.w.sum(), rows.w.sum())

    readers = (*readers, cover) if levels_of(task.config.loss) else readers
    scores = task.evaluate(session, split, loop, watching(*readers)) if readers else task.evaluate(session, split, loop)
    return scores | {name: float(value) for name, value in means.values().items()}
