"""The gradient of an expected loss: one backward pass that carries both the pathwise and the score-function terms."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from mlrun.errors import suggest
from mlrun.stochastic.backward import backpropagate
from mlrun.stochastic.basic import as_real
from mlrun.stochastic.ops import UNFINISHED, OpResult
from mlrun.stochastic.runs import RunID

Baseline = Literal["leave_one_out", "none"]


def _less_the_others_mean(losses: np.ndarray) -> np.ndarray:
    return (losses - losses.mean()) * (len(losses) / (len(losses) - 1))


# From the losses of a batch to the weight of each rollout's scores.
BASELINES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "leave_one_out": _less_the_others_mean,
    "none": lambda losses: losses,
}


def compute_batch_grads(losses: Sequence[OpResult], baseline: Baseline = "leave_one_out") -> None:
    """Runs backward for a hand-written loop: each call's `.grad` becomes its share of the gradient of the mean loss.

    Each of `losses` is the result of a run of its own.
    """
    if baseline not in BASELINES:
        raise ValueError(f"there is no baseline {baseline!r}. {suggest(baseline, BASELINES, 'baselines')}")
    if not all(isinstance(loss, OpResult) for loss in losses) or len({loss._run for loss in losses}) < len(losses):
        raise ValueError("each loss must be an op's result, from a run of its own")
    if len(losses) < (2 if baseline == "leave_one_out" else 1):
        raise ValueError(f"{len(losses)} losses are too few for the baseline {baseline}")
    weights = BASELINES[baseline](np.array([single(loss.value) for loss in losses])) / len(losses)
    for loss, weight in zip(losses, weights.tolist(), strict=True):
        estimate(loss._run, loss, weight, 1 / len(losses))


def single(value: Any) -> float:
    if isinstance(value, str | bytes) or value is None:
        raise TypeError(f"{value!r:.40} is not a number")
    number = as_real(value)
    return number if type(number) is float else number.item()


def estimate(run: RunID, loss: Any, weight: float, share: float) -> list[OpResult]:
    """Starts the loss's gradient at `share` and weighs each score by `weight`. Returns the calls that it reached.

    Every sample counts, linked to the loss or not, since Python code may have branched on its value.
    """
    samples = []
    for call in run.calls:
        if call.value is UNFINISHED:
            continue
        op, follows = call.op, any(source._varies for source in call._sources)
        call._varies = op._trained or (follows and op._passes_gradient)
        if not op._passes_gradient and call._kept and "draw" in call._kept and (follows or not run.is_episode):
            samples.append((call._kept["draw"], call))
    roots: list[tuple[OpResult, Any]] = [(call, 0.0) for _, call in sorted(samples, key=lambda pair: pair[0])]
    if isinstance(loss, OpResult) and (loss._varies or not run.is_episode):
        roots.append((loss, share))
    run.weight = weight
    try:
        return backpropagate(roots, varying_only=run.is_episode)
    finally:
        run.weight = 1.0
