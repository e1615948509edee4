"""A model's answers as labels, and as the columns of a table."""

from collections.abc import Sequence

import numpy as np

from mlrun.errors import InputError
from mlrun.inference.heads import Answers, Head

MAX_COLUMNS = 50_000


def labelled(head: Head, answers: Answers) -> np.ndarray:
    named = head.classes and answers.probabilities is not None
    return np.array(head.classes)[answers.values] if named else answers.values


def columns(heads: Sequence[Head], answers: Sequence[Answers]) -> dict[str, np.ndarray]:
    """`prediction`, then any `p_<class>` or `q_<level>`. With several targets, each has the target's name in it."""
    predictions, others = dict[str, np.ndarray](), dict[str, np.ndarray]()
    for head, found in zip(heads, answers, strict=True):
        values = labelled(head, found).reshape(len(found.values), -1)
        if (width := values.shape[1] * (1 + len(head.quantiles))) > MAX_COLUMNS:
            raise InputError(f"The model gives {width:,} values a row, too many for a table. Use mlrun.load.")
        names = head.names if len(head.names) == values.shape[1] else range(values.shape[1])
        suffixes = [f"_{name}" if len(names) > 1 or len(heads) > 1 else "" for name in names]
        predictions |= {f"prediction{suffix}": column for suffix, column in zip(suffixes, values.T, strict=True)}
        if found.probabilities is not None and found.probabilities.ndim == 2:
            labels = [f"{suffixes[0]}_{label}" for label in head.classes] or [f"_{name}" for name in names]
            others |= {f"p{label}": column for label, column in zip(labels, found.probabilities.T, strict=True)}
        if found.quantiles is not None:
            by_target = found.quantiles.reshape(len(values), len(head.quantiles), -1).T
            for suffix, by_level in zip(suffixes, by_target, strict=True):
                others |= {f"q{suffix}_{level}": each for level, each in zip(head.quantiles, by_level, strict=True)}
    return predictions | others
