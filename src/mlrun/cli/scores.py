"""A run's results in words, for the end of `train` and for `show`."""

from collections.abc import Mapping
from typing import Any

from mlrun.cli.terminal import number
from mlrun.runs.run import Run


def scores(run: Run) -> dict[str, str]:
    """The last, best, baseline and test results, a line each."""
    split = "val/" if any(name.startswith("val/") for name in run.metrics) else "train/"
    lines = {"last": _listed(run.metrics, split)}
    if run.best and run.record.monitor:
        lines["best"] = f"{_listed(run.best['metrics'], split)}  (step {run.best['step']:,})"
    if run.best and (baseline := run.record.baseline) and (line := _listed(baseline["metrics"], split)):
        lines["baseline"] = f"{line}  (always {baseline['answer']})"
    lines["test"] = _listed(run.metrics, "test/")
    if run.best and (positive := run.record.positive):
        lines["f1"] = f"is of the class {positive}; data.positive chooses another"
    return {name: line for name, line in lines.items() if line}


def _listed(metrics: Mapping[str, Any], split: str) -> str:
    shown = [name for name in metrics if name.startswith(split) and not name.endswith(("/lr", "/grad_norm"))]
    return "  ".join(f"{name} {number(metrics[name])}" for name in sorted(shown, key=lambda name: "loss" not in name))
