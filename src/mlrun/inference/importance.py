"""Permutation importance: how much worse a model scores when one column's values are shuffled among the rows."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlrun.checks.progress import with_progress
from mlrun.data.keys import Key
from mlrun.data.loader_splits import LoaderSplit
from mlrun.errors import InputError
from mlrun.inference.ensemble import Ensemble
from mlrun.inference.pooling import Group, pooled, score_rows
from mlrun.tasks.predictor import Predictor
from mlrun.tasks.saved_run import SavedRun
from mlrun.training.sampled import Rows

MAX_COLUMNS = 2000
_MOST_INPUTS = 2**26  # values of x, of all the members


class Effort(NamedTuple):
    rows: int  # at most so many are shuffled
    repeats: int


THOROUGH = Effort(rows=5000, repeats=5)


def input_columns(saved: SavedRun) -> Mapping[str, slice]:
    """Where each column lies in `x`: a category's one-hot values, or a number with its flag, move as one."""
    shape = saved.described["arrays"].get("x", {}).get("shape", ())
    if saved.data_kind == "table":
        from mlrun.data.table.preprocessor import Preprocessor

        spans = Preprocessor(saved.preprocessing).spans
    elif saved.data_kind != "text" and len(shape) == 1:
        spans = {f"x[{place}]": slice(place, place + 1) for place in range(shape[0])}
    else:
        raise InputError(
            f"--importance is for a table, or one array of rows and columns. {saved.run.id} takes neither."
        )
    if len(spans) > MAX_COLUMNS:
        raise InputError(f"--importance is for up to {MAX_COLUMNS:,} columns, and {saved.run.id} has {len(spans):,}.")
    return spans


class _Member:
    """A member with a sample of its rows."""

    def __init__(self, predictor: Predictor, arrays: Mapping[str, np.ndarray]) -> None:
        self._predictor, self.spans, self._x = predictor, input_columns(predictor.saved), arrays["x"]
        self._rows = Rows(self._outputs(self._x), arrays["y"], arrays.get("w", np.ones(len(self._x))).astype(float))

    def scored(self, column: str | None = None, repeat: int = 0) -> Rows:
        """Members with the same rows shuffle them alike, as if the table itself had been shuffled."""
        if column is None or column not in self.spans:
            return self._rows
        x, span = self._x.copy(), self.spans[column]
        x[:, span] = x[np.random.default_rng([1, repeat]).permutation(len(x)), span]
        return self._rows._replace(output=self._outputs(x))

    def _outputs(self, x: np.ndarray) -> np.ndarray:
        size = self._predictor.rows_at_once
        return np.concatenate(
            [self._predictor({"x": x[start : start + size]}, start) for start in range(0, len(x), size)]
        )


def permutation_importance(
    model: Ensemble, groups: Sequence[Group], effort: Effort, threshold: float | None
) -> dict[str, Any]:
    """Each column's mean change in every score. They are ranked by the loss, or else by the first metric."""
    task, samples = groups[0][0].task, [_sample(model, group, effort.rows // len(groups) or 1) for group in groups]

    def scores(column: str | None = None, repeat: int = 0) -> dict[str, float]:
        rows = pooled(model, [{n: member.scored(column, repeat) for n, member in each.items()} for each in samples])
        return score_rows(model, task, rows, threshold)

    usual = scores()
    modes = {"loss": "min"} | {metric.name: metric.mode for metric in task.metrics or ()}
    if not (metric := next((name for name in usual if modes.get(name)), None)):
        raise InputError("--importance needs a built-in loss or metric. Add one, as in 'metrics=[accuracy]'.")
    names = dict.fromkeys(name for group in samples for member in group.values() for name in member.spans)
    changes: dict[str, list[dict[str, float]]] = {name: [] for name in names}
    for name, repeat in with_progress(list(itertools.product(names, range(effort.repeats))), "Shuffling columns"):
        changes[name].append({key: value - usual[key] for key, value in scores(name, repeat).items()})
    columns = [_summary(name, each, metric, 1 if modes[metric] == "min" else -1) for name, each in changes.items()]
    return {
        "kind": "importance",
        "metric": metric,
        "mode": modes[metric],
        "rows": sum(len(next(iter(each.values())).scored().y) for each in samples),
        "repeats": effort.repeats,
        "columns": sorted(columns, key=lambda column: -column["importance"]),
    }


def _sample(model: Ensemble, group: Group, most: int) -> dict[int, _Member]:
    width = sum(member.zeros("x", 1)["x"].size for member in model.members)
    members = {}
    for place, scorable in group.items():
        split = scorable.rows
        if split is None or isinstance(split, LoaderSplit) or "y" not in model.first.described["arrays"]:
            raise InputError("--importance needs rows that mlrun can pick, with one array y. Give them as a FILE.")
        rows = np.sort(np.random.default_rng(0).permutation(len(split))[: max(2, min(most, _MOST_INPUTS // width))])
        members[place] = _Member(model.predictors[place], split.take(rows, Key(0, "val", 0, 0)))
    return members


def _summary(name: str, changes: list[dict[str, float]], metric: str, sign: int) -> dict[str, Any]:
    worse = [sign * each[metric] for each in changes]
    return {
        "column": name,
        "importance": float(np.mean(worse)),
        "std": float(np.std(worse, ddof=1)) if len(worse) > 1 else None,
        "changes": {key: float(np.mean([each[key] for each in changes])) for key in changes[0]},
    }
