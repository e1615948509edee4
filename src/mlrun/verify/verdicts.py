"""Turns what was measured of a gradient into a Check."""

import numpy as np

from mlrun.checks.differences import Finding
from mlrun.checks.report import Check
from mlrun.graph import Arrays
from mlrun.runs.record import engine_label
from mlrun.training.engine import Engine

# Relative L2 distance between two engines' losses or gradients, from equal weights.
PARITY = {"float32": 1e-5, "float64": 1e-10}


def engine_name(engine: Engine) -> str:
    return f"compiled {engine.name}" if engine.compiled else engine_label(engine.name, engine.simulated)


def is_reference(engine: Engine) -> bool:
    """Whether it is the plain NumPy executor, with which all others are compared."""
    return engine.name == "numpy" and not engine.compiled


def compared_note(engine: Engine) -> str:
    return (
        f"{engine_name(engine)} has no float64, so its gradients were compared with NumPy's, which were checked in it."
    )


def verdict(name: str, findings: list[Finding]) -> Check:
    kinks, error = sum(each.kinks for each in findings), max(each.error for each in findings)
    facts = {"error": error, "kinks": kinks}
    if not all(each.finite for each in findings):
        return Check(name, "failed", "The gradient is not finite.", facts)
    if wrong := next((each.wrong for each in findings if each.wrong), None):
        return Check(name, "failed", f"Expected a slope of {wrong[0]:.6g} but got {wrong[1]:.6g}.", facts)
    if any(each.pending for each in findings):
        cause = "The loss is too rough here to measure its slope: it may jump, or round to float32 inside."
        return Check(name, "inconclusive", cause, facts)
    if all(each.negligible for each in findings):
        return Check(name, "warning", "The gradient is zero, or too small to tell from zero, on this batch.", facts)
    return Check(name, "passed", "", facts)


def distance(ours: Arrays, theirs: Arrays) -> float:
    """Relative L2, over all the arrays of `ours` together."""
    apart = sum(float(np.sum((np.asarray(theirs[name], float) - array) ** 2)) for name, array in ours.items())
    size = sum(float(np.sum(np.asarray(array, float) ** 2)) for array in ours.values())
    return (apart / size) ** 0.5 if size else apart**0.5
