"""evaluation.json: the plots' data that `mlrun eval` last found, kept for the report to draw."""

import contextlib
import json
from typing import Any

from mlrun.files import read_regular, to_json, write_atomically
from mlrun.runs.run import Run

NAME = "evaluation.json"


def keep_outcomes(run: Run, step: int, outcomes: dict[str, Any]) -> None:
    if outcomes:
        with contextlib.suppress(OSError):  # a folder that cannot be written can still be scored
            document = {"step": step, "splits": kept_outcomes(run) | outcomes}
            write_atomically(run.dir / NAME, to_json(document).encode())


def kept_outcomes(run: Run) -> dict[str, Any]:
    """By split, and any `importance`. Empty unless they are of the checkpoint that is the best now."""
    try:
        document = json.loads(read_regular(run.dir / NAME))
        if run.best and document["step"] == run.best["step"]:
            return {split: each for split, each in document["splits"].items() if _is_whole(each)}
    except (OSError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
        pass
    return {}


def _is_whole(drawn: dict[str, Any]) -> bool:
    lists = {"confusion": ("labels", "counts"), "scatter": ("actual", "predicted"), "importance": ("columns",)}
    return isinstance(drawn["rows"], int) and all(isinstance(drawn[key], list) for key in lists[drawn["kind"]])
