"""Scores of outputs that no Session made: an ensemble's, those for shuffled inputs, and decisions at a threshold."""

from collections.abc import Mapping, Sequence

import numpy as np

from mlrun.data.dataset import Dataset
from mlrun.data.keys import Key
from mlrun.data.source import Microbatch
from mlrun.errors import InputError
from mlrun.experiment.baseline import built_in_loss
from mlrun.inference.ensemble import Ensemble
from mlrun.inference.splits import Scorable
from mlrun.nn.metrics import METRICS, OF_DECISIONS, Metric
from mlrun.tasks.task import Task
from mlrun.training.mixed import by_target
from mlrun.training.sampled import Rows
from mlrun.training.scores import Decode, MetricAccumulator

Group = dict[int, Scorable]  # members that are scored on the same rows, by their places in the ensemble


def pooled(model: Ensemble, groups: Sequence[Mapping[int, Rows]]) -> Rows:
    """Each group's rows with the mean of its members' outputs, end to end."""
    parts = []
    for group in groups:
        place, rows = next(iter(group.items()))
        output = model.combined([each.output for each in group.values()], list(group))
        parts.append(Rows(output, model.rescaled(rows.y, place), rows.w))
    return Rows(*map(np.concatenate, zip(*parts, strict=True)))


def score_rows(model: Ensemble, task: Task, rows: Rows, threshold: float | None) -> dict[str, float]:
    """The task's metrics, and its loss if that is a built-in one."""
    data = task.data
    assert isinstance(data, Dataset)
    loss = built_in_loss(task, data, *rows)
    metrics = [metric for metric in task.metrics or () if not metric.of_loss]
    scores = ({} if loss is None else {"loss": loss}) | _measured(metrics, rows, data.decode, data.ignore_index)
    return scores if threshold is None else scores | score_decisions(model, rows, threshold)


def _measured(metrics: Sequence[Metric], rows: Rows, decode: Decode | None, ignored: int | None) -> dict[str, float]:
    accumulator = MetricAccumulator(metrics, decode, ignored)
    arrays = {"y": rows.y} if (rows.w == 1).all() else {"y": rows.y, "w": rows.w}
    accumulator.add(Microbatch(arrays, len(rows.y), Key(0, "val", 0, 0)), {"prediction": rows.output})
    return accumulator.values()


def score_decisions(model: Ensemble, rows: Rows, threshold: float) -> dict[str, float]:
    """Accuracy, f1, precision and recall, of an output that makes the decisions that the threshold does."""
    data, is_mixed, output = model.first.dataset(), len(model.heads) > 1, rows.output.copy()
    for head in (head for head in model.heads if head.is_binary):
        answers = head.answers(rows.output, threshold)
        if answers.probabilities is None:
            raise InputError("This model's outputs are not logits, so a threshold cannot act on them. Remove it.")
        if is_mixed:
            output[:, head.outputs] = np.eye(2)[answers.values]
        else:
            output = answers.values - 0.5  # as lone logits
    metrics = [] if is_mixed else [METRICS[name].about(model.heads[0].positive) for name in OF_DECISIONS]
    metrics += [each for name in OF_DECISIONS for each in by_target(METRICS[name], data, only_binary=is_mixed)]
    return _measured(metrics, rows._replace(output=output), None, model.first.ignore_index)
