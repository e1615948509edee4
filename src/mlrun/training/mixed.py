"""The loss and the baseline of targets of mixed kinds, and a score for each of several targets."""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from mlrun import nn
from mlrun.autograd import Tensor, stack
from mlrun.data.dataset import Dataset
from mlrun.data.parts import output_parts
from mlrun.nn.metrics import Metric
from mlrun.training.scores import main_output

MOST_SCORED_APART = 10  # targets of one kind; more would bury the scores over all of them


def mixed_loss(data: Dataset) -> Callable[[Any, Tensor], Tensor]:
    """Cross-entropy for each target of classes, and the squared error for each quantity."""
    parts, width = output_parts(data, data.num_outputs), data.num_outputs

    def loss(output: Any, y: Tensor) -> Tensor:
        output, losses = main_output(output), []
        if output.shape[1:] != (width,):
            raise ValueError(
                f"the model gives outputs of shape {output.shape[1:]}, and the targets need {width}: one for each "
                "class and quantity. Size its last layer by ${data:num_outputs}."
            )
        for index, part in enumerate(parts):
            own, target = output[:, part.outputs], y[:, index : index + 1]
            if part.classes:
                is_target = (target == np.arange(len(part.classes), dtype=y.dtype)).to(own.dtype)
                losses.append(-(own.log_softmax(1) * is_target).sum(1))
            else:
                losses.append(nn.mse_loss(own, target, reduction="none").sum(1))
        return stack(losses, 1)

    return loss


def mixed_answer(data: Dataset, y: np.ndarray, w: np.ndarray | None) -> np.ndarray:
    """The outputs of a model that ignores its inputs: the logarithms of the classes' shares, and the means."""
    answers = []
    for part, column in zip(output_parts(data, data.num_outputs), y.T, strict=True):
        if part.classes:
            shares = np.bincount(column.astype(np.int64), w, len(part.classes))
            answers.append(np.log(np.maximum(shares / shares.sum(), 0.5 / len(y))))
        else:
            answers.append(np.average(column[:, None].astype(np.float64), 0, w))
    return np.concatenate(answers)


def by_target(metric: Metric, data: Dataset, only_binary: bool = False) -> Iterator[Metric]:
    """A built-in metric for each of a table's several targets that it suits, named as in `rmse_price`."""
    target = data.preprocessing.get("target", {})
    names, parts = target.get("names", ()), target.get("parts")
    if not metric.task or not (parts or 1 < len(names) <= MOST_SCORED_APART):
        return
    parts = parts or [{"task": data.task}] * len(names)
    outputs = [part.outputs for part in output_parts(data, data.num_outputs)] if "parts" in target else None
    labels = [re.sub(r"\W+", "_", name).strip("_") for name in names]
    for index, (label, part) in enumerate(zip(labels, parts, strict=True)):
        if part["task"] != metric.task or (only_binary and "positive" not in part):
            continue
        own = metric.about(part.get("positive", 1))
        field = "each" if own.each else "score"
        reading = functools.partial(_of_one, getattr(own, field), outputs[index] if outputs else index, index, part)
        name = f"{metric.name}_{label if label and labels.count(label) == 1 else index + 1}"
        yield dataclasses.replace(own, name=name, **{field: reading})  # type: ignore[arg-type]


def _of_one(function: Any, outputs: Any, index: int, part: Any, output: np.ndarray, y: np.ndarray, *w: Any) -> Any:
    output, y = output[:, outputs], y[:, index]
    if "classes" in part:
        y = y.astype(np.int64)
    elif "std" in part:
        output, y = (each.astype(np.float64) * part["std"] + part["mean"] for each in (output, y))
    return function(output, y, *w)
