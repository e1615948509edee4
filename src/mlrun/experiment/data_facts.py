"""What a run records of its training data, so that new data can be checked once the old is gone."""

import json
import math
from typing import Any

import numpy as np

from mlrun.data.dataset import Dataset, Split
from mlrun.data.keys import Key
from mlrun.data.listing import shown
from mlrun.data.user_datasets import SampleSplit
from mlrun.experiment.baseline import describe_answer, fit_answer, score_answer
from mlrun.experiment.calibrating import PRIOR, prior_for
from mlrun.graph import Arrays
from mlrun.nn.metrics import OF_POSITIVE
from mlrun.tasks.task import Task

# These keep run.json small, and the look at the inputs brief.
_MOST_ANSWERS, _MOST_COLUMNS = 4096, 512
_SAMPLED_VALUES, _SAMPLED_ROWS, _FEWEST_ROWS = 2**18, 4096, 16
_KEY = Key(0, "val", 0, 0)  # under which rows are not augmented

_ranges: dict[str, dict[str, Any]] = {}  # of the last data, by fingerprint: a sweep's trials mostly share theirs


def data_facts(task: Task) -> dict[str, Any]:
    """For run.json: `baseline`, `positive`, `calibration` and `statistics`, which is text to keep listings fast."""
    data = task.data
    if not isinstance(data, Dataset):
        return {}
    answer, statistics, facts = fit_answer(task), dict[str, Any](), dict[str, Any]()
    splits = task.loop_settings.scored_splits
    scores = {f"{split}/{k}": v for split in splits for k, v in score_answer(answer, task, split).items()}
    if answer is not None and scores:
        facts["baseline"] = {"answer": describe_answer(answer, data, task.config.loss), "metrics": scores}
    if data.positive is not None and any(metric.name in OF_POSITIVE and metric.task for metric in task.metrics or ()):
        facts["positive"] = shown(data.classes[data.positive])
    loss: Any = task.config.loss
    if getattr(loss, "class_weights", None) == "balanced":
        statistics["class_weights"] = loss.weights(data).tolist()
    if prior := prior_for(task):
        facts["calibration"] = {PRIOR: prior}
    if answer is not None and answer.size <= _MOST_ANSWERS:
        statistics["answer"] = answer.tolist()
    # mlrun prepares new tables, images and text itself.
    if data.preprocessing.get("kind", "arrays") in ("arrays", "standardise"):
        if task.fingerprint not in _ranges:
            _ranges.clear()
            _ranges[task.fingerprint] = input_ranges(data.splits["train"])
        statistics["inputs"] = _ranges[task.fingerprint]
    return facts | {"statistics": json.dumps(statistics, separators=(",", ":"))}


def input_ranges(split: Split) -> dict[str, Any]:
    """For each float input, over a spread of rows: its `std`, and the `low` and `high` of each column or of all."""
    batches, ranges = _sample(split), {}
    for name, first in batches[0].items():
        arrays = [batch[name] for batch in batches if name in batch]
        if name.partition("/")[0] != "x" or first.dtype.kind != "f" or not first.size:
            continue
        by_column = first.ndim == 2 and first.shape[1] <= _MOST_COLUMNS and len({a.shape[1:] for a in arrays}) == 1
        values = np.concatenate([array.reshape(-1, first.shape[1] if by_column else 1) for array in arrays])
        if np.isfinite(values).all():
            ends = {"low": values.min(0).tolist(), "high": values.max(0).tolist()}
            ranges[name] = {**ends, "std": float(values.std(dtype=np.float64)), "rows": sum(map(len, arrays))}
    return ranges


def _sample(split: Split) -> list[Arrays]:
    def spread(count: int) -> np.ndarray:
        return np.linspace(0, len(split) - 1, min(len(split), count), dtype=int)

    if isinstance(split, SampleSplit):  # the few rows that its fingerprint reads, since one may be slow to load
        return [split.take(row, _KEY) for row in spread(_FEWEST_ROWS)[:, None]]
    size = sum(math.prod(array.shape) for array in split.take(np.arange(1), _KEY).values())
    return [split.take(spread(min(_SAMPLED_ROWS, max(_FEWEST_ROWS, _SAMPLED_VALUES // max(1, size)))), _KEY)]
