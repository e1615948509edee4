"""From a model's raw outputs to what they mean: labels with probabilities, or quantities in the user's units."""

from typing import NamedTuple

import numpy as np

from mlrun.errors import InputError
from mlrun.tasks.saved_run import SavedRun

MAX_COLUMNS = 50_000


class Answers(NamedTuple):
    values: np.ndarray  # class numbers where there are classes
    probabilities: np.ndarray | None = None  # the last axis is the class, or the yes-or-no label


def interpret(saved: SavedRun, output: np.ndarray) -> Answers:
    shape = (len(output), *saved.described["arrays"].get("y", {}).get("shape", ()))
    elementwise = output.size == np.prod(shape)
    if saved.described["task"] != "classification":
        decode = saved.dataset().decode
        output = output.reshape(shape) if elementwise else output
        return Answers(decode(output) if decode else output)
    if elementwise and len(saved.classes) in (0, 2):
        logits = output.reshape(shape).astype(np.float64)
        yes, no = (np.exp(-np.logaddexp(0, sign * logits)).astype(output.dtype) for sign in (-1, 1))
        return Answers((logits > 0).astype(np.int64), np.stack([no, yes], -1) if saved.classes else yes)
    if output.ndim < 2 or output.shape[-1] < len(saved.classes) or not saved.classes:
        return Answers(output)  # a loss of the user's own reads these in a way of its own
    logits = output[..., : len(saved.classes)].astype(np.float64)
    odds = np.exp(logits - logits.max(-1, keepdims=True))
    return Answers(logits.argmax(-1), (odds / odds.sum(-1, keepdims=True)).astype(output.dtype))


def labelled(saved: SavedRun, answers: Answers) -> np.ndarray:
    named = saved.classes and answers.probabilities is not None
    return np.array(saved.classes)[answers.values] if named else answers.values


def columns(saved: SavedRun, answers: Answers) -> dict[str, np.ndarray]:
    """`prediction` and `p_<class>`; with several targets, `prediction_<target>` and any `p_<target>`."""
    values = labelled(saved, answers).reshape(len(answers.values), -1)
    if values.shape[1] > MAX_COLUMNS:
        raise InputError(f"The model gives {values.shape[1]:,} values a row, too many for a table. Use mlrun.load.")
    names = saved.preprocessing.get("target", {}).get("names", ())
    names = names if len(names) == values.shape[1] else range(values.shape[1])
    found = {f"prediction_{name}" if len(names) > 1 else "prediction": values[:, n] for n, name in enumerate(names)}
    if answers.probabilities is not None and answers.probabilities.ndim == 2:
        found |= {f"p_{name}": answers.probabilities[:, n] for n, name in enumerate(saved.classes or names)}
    return found
