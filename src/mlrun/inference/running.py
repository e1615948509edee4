"""Running an ensemble's members on new inputs, which each prepares as its own training did."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mlrun.checks.progress import quietly
from mlrun.inference.ensemble import Ensemble
from mlrun.inference.inputs import read_inputs
from mlrun.tasks.predictor import Predictor


def outputs_for(
    model: Ensemble,
    predictors: Sequence[Predictor],
    source: Any,
    keep: Sequence[str] = (),
    settings: Sequence[str] = (),
) -> Iterator[tuple[np.ndarray, Mapping[str, Any]]]:
    """The combined output for some rows at a time, with their cells in the columns to `keep`."""
    rows, done = min(each.rows_at_once for each in predictors), 0
    first, *others = (read_inputs(member, source, rows, keep, settings) for member in model.members)
    for x, kept in first:
        with quietly():  # the first member has said what there is to say of these rows
            inputs = [x, *(next(parts)[0] for parts in others)]
        output = model.combined([predictor(each, done) for predictor, each in zip(predictors, inputs, strict=True)])
        done += len(output)
        yield output, kept
