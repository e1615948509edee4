"""`mlrun.log`. It imports nothing heavy, since a script may call it under any framework."""

import json
import os
import warnings
from typing import Any

LOG_VARIABLE = "MLRUN_LOG"  # names the file that mlrun follows


def log(step: int | None = None, **values: Any) -> None:
    """Reports metrics to the run that started this script, as in `mlrun.log(step=3, val_loss=0.41)`.

    It does nothing outside a run, and on any rank but the first. A value is a number, or anything that `float` takes.
    """
    path = os.environ.get(LOG_VARIABLE)
    if not path or any(os.environ.get(name, "0") != "0" for name in ("RANK", "LOCAL_RANK")):
        return
    report = {}
    for name, value in (values if step is None else {"step": step, **values}).items():
        try:
            report[name] = value if name == "split" else float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError):
            warnings.warn(f"mlrun.log leaves out {name}, which is not one number.", stacklevel=2)
    with open(path, "a", encoding="utf-8") as file:
        file.write(json.dumps(report, default=str) + "\n")
