"""Tests a stochastic program's gradient estimator for bias, at its starting weights and in float64.

The truth is always a finite difference of the expected loss, so it owes nothing to any backward function.
"""

import contextlib
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from statistics import NormalDist
from typing import NamedTuple, TypeVar

import numpy as np

from mlrun.autograd.context import FLOAT, setting
from mlrun.checks.progress import with_progress
from mlrun.checks.report import Check, Status
from mlrun.data.keys import reseed_globals, stream
from mlrun.errors import RunError, users_code
from mlrun.stochastic.episodes import Episode
from mlrun.stochastic.replay import Held, NotEnumerable, all_paths, replay
from mlrun.stochastic.runner import RolloutError
from mlrun.stochastic.source import Rollouts
from mlrun.stochastic.surrogate import Row
from mlrun.tasks.rollouts.settings import RolloutSettings
from mlrun.tasks.task import SteppedTask

log = logging.getLogger(__name__)

T = TypeVar("T")
ALPHA = 0.001  # the chance of a false alarm, over all the directions together
MARGIN = 0.1  # the share of the gradient by which a bias may go unseen
UNIT = 4  # rollouts in a batch. A baseline couples them, so the batch is the unit that is sampled.
PILOT_BATCHES, MIN_BATCHES = 512, 2048  # scores are skewed, and fewer batches raise false alarms
MAX_COORDINATES = 8
MAX_CALLS = 5_000_000  # of ops, unless data.gradcheck_batches asks for more
_EXACT_STEP, _SAMPLED_STEP = 1e-5, 0.01
_STAGES = {"pilot": "Choosing the sample size", "test": "Testing for bias"}
_CHUNK = 64  # batches played at once


def check_bias(task: SteppedTask) -> list[Check]:
    """One check for each trained value or, where there are many, one along the gradient and one at random."""
    source, settings = task.feed.source, task.config.data
    assert isinstance(source, Rollouts) and isinstance(settings, RolloutSettings)
    subject = _Subject(task, source)
    try:
        with setting(FLOAT, np.dtype(np.float64)):
            with contextlib.suppress(NotEnumerable):
                return _enumerate(subject)
            return _sample(subject, settings.gradcheck_batches)
    except RolloutError as error:
        raise RunError(f"While testing for bias, {error}") from error
    finally:
        source.surrogate.load(task.state)


class _Direction(NamedTuple):
    name: str
    vector: np.ndarray


class _Subject:
    """The program, with its trained weights as one vector."""

    def __init__(self, task: SteppedTask, source: Rollouts) -> None:
        self.episodes, self.seed, self._surrogate = source.episodes, source.seed, source.surrogate
        self._names = task.loop_settings.trainable
        self._state = {
            name: array.astype(np.float64) if array.dtype.kind == "f" else array for name, array in task.state.items()
        }
        self.size = sum(self._state[name].size for name in self._names)
        self.calls = 0
        self.move(np.zeros(self.size))

    def move(self, offset: np.ndarray) -> None:
        """Puts the weights at `offset` from where they start."""
        parts = np.split(offset, np.cumsum([self._state[name].size for name in self._names])[:-1])
        moved = {
            name: np.asarray(self._state[name] + part.reshape(self._state[name].shape))
            for name, part in zip(self._names, parts, strict=True)
        }
        self._surrogate.load(self._state | moved)

    def around(self, direction: _Direction, step: float, measure: Callable[[], T]) -> list[T]:
        """What `measure` gives a step ahead, and a step behind."""
        values = []
        for sign in (1, -1):
            self.move(sign * step * direction.vector)
            values.append(measure())
        self.move(np.zeros(self.size))
        return values

    def play(self, names: Sequence[int | str], count: int, held: Sequence[Held] = ()) -> list[Episode]:
        reseed_globals(self.seed, *names)
        played = self.episodes.play((self.seed, *names), count, held)
        self.calls += sum(len(each.run.calls) for each in played)
        return played

    def gradient(self, rows: Sequence[Sequence[Row]]) -> np.ndarray:
        grads = self._surrogate.gradients(rows)
        return np.concatenate([np.ravel(grads[name]) for name in self._names])

    def batch_gradients(self, played: Sequence[Episode]) -> Iterator[np.ndarray]:
        for first in range(0, len(played), UNIT):
            yield self.gradient(self.episodes.batch_rows(played[first : first + UNIT]))

    def expected_loss(self) -> np.ndarray | None:
        with users_code("model: expected_loss failed"):
            value = self.episodes.program.expected_loss()
            return None if value is None else np.array(float(value))

    def directions(self, estimate: Callable[[], np.ndarray]) -> list[_Direction]:
        if self.size <= MAX_COORDINATES:
            names = [
                name.removeprefix("model/") + (str(list(index)) if index else "")
                for name in self._names
                for index in np.ndindex(self._state[name].shape)
            ]
            return list(map(_Direction, names, np.eye(self.size)))
        # The first shows a wrong size; the second, a part that is missing from the estimate altogether.
        vectors = {"along the gradient": estimate(), "at random": stream(self.seed, "bias").normal(size=self.size)}
        norms = {name: float(np.linalg.norm(vector)) for name, vector in vectors.items()}
        return [_Direction(name, vectors[name] / norm) for name, norm in norms.items() if 0 < norm < math.inf]


def _enumerate(subject: _Subject) -> list[Check]:
    episodes, seed = subject.episodes, (subject.seed, "replay")
    paths = all_paths(episodes, subject.seed)

    def expected_loss() -> np.ndarray:
        chances, played = replay(episodes, seed, paths)
        return np.array(math.fsum(chance * each.values["loss"] for chance, each in zip(chances, played, strict=True)))

    middle = float(expected_loss())
    chances, played = replay(episodes, seed, paths)
    # A baseline is linear in the other rollouts' losses, so on average each of them stands at the mean.
    weights = [episodes.weights([each.values["loss"], *[middle] * (UNIT - 1)])[0] for each in played]
    estimate = subject.gradient(episodes.rows(played, (np.array(weights) * chances).tolist(), chances))
    checks = []
    for direction in with_progress(subject.directions(lambda: estimate), "Going through the outcomes"):
        ahead, behind = map(float, subject.around(direction, _EXACT_STEP, expected_loss))
        exact, mean = (ahead - behind) / (2 * _EXACT_STEP), float(estimate @ direction.vector)
        tolerance = 1e-5 * abs(exact) + 1e-8 * (1 + abs(middle))
        kink = abs(ahead - 2 * middle + behind) / (2 * _EXACT_STEP)
        status: Status = "passed" if abs(mean - exact) <= tolerance else "failed"
        detail = f"over all {len(paths):,} outcomes the estimator's mean is {mean:.7g}; the gradient is {exact:.7g}"
        if status == "failed" and abs(mean - exact) <= tolerance + kink:
            status, detail = "inconclusive", f"{detail}, but the loss has a kink here. Start from other weights."
        facts = {"method": "enumeration", "outcomes": len(paths), "estimate": mean, "gradient": exact}
        checks.append(Check(f"bias {direction.name}", status, detail, facts))
    return checks


def _sample(subject: _Subject, asked: int | None) -> list[Check]:
    directions = subject.directions(lambda: np.sum([*subject.batch_gradients(subject.play(["aim"], UNIT * _CHUNK))], 0))
    exact = None
    if subject.expected_loss() is not None:
        sides = np.array([subject.around(each, _EXACT_STEP, subject.expected_loss) for each in directions])
        exact = (sides[:, 0] - sides[:, 1]) / (2 * _EXACT_STEP)
    z = NormalDist().inv_cdf(1 - ALPHA / (2 * len(directions)))

    subject.calls = 0
    estimates, truths = _measure(subject, directions, exact, "pilot", PILOT_BATCHES)
    affordable = MAX_CALLS * PILOT_BATCHES // max(subject.calls, 1)
    needed = max(_needed(z, (estimates - truths).std(0, ddof=1), _margins(truths.mean(0))))
    # The size is fixed before the test begins. The least one still shows a gross bias.
    count = asked or (needed if needed <= affordable else MIN_BATCHES)
    log.info("Testing for bias on %s batches of %d rollouts.", f"{count:,}", UNIT)

    estimates, truths = _measure(subject, directions, exact, "test", count)
    spreads, margins = (estimates - truths).std(0, ddof=1), _margins(truths.mean(0))
    columns = zip(estimates.mean(0), truths.mean(0), spreads, margins, _needed(z, spreads, margins), strict=True)
    return [
        _verdict(
            each.name, float(mean), float(truth), z * spread / math.sqrt(count), margin, count, more, exact is None
        )
        for each, (mean, truth, spread, margin, more) in zip(directions, columns, strict=True)
    ]


def _measure(
    subject: _Subject, directions: Sequence[_Direction], exact: np.ndarray | None, stage: str, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """For each batch and direction, the estimate and the truth."""
    vectors, estimates, truths = np.array([each.vector for each in directions]), [], []
    for start in with_progress(range(0, count, _CHUNK), _STAGES[stage]):
        names, size = ("bias", stage, start), UNIT * min(_CHUNK, count - start)
        noted = [Held() for _ in range(size if exact is None else 0)]
        played = subject.play(names, size, noted)
        estimates += [vectors @ gradient for gradient in subject.batch_gradients(played)]
        if exact is None:
            truths.append(np.transpose([_slopes(subject, each, names, played, noted) for each in directions]))
    return np.array(estimates), np.concatenate(truths) if exact is None else np.tile(exact, (count, 1))


def _slopes(
    subject: _Subject,
    direction: _Direction,
    names: Sequence[int | str],
    played: Sequence[Episode],
    noted: Sequence[Held],
) -> np.ndarray:
    """For each batch, a finite difference whose mean is that of the expected loss.

    The rollouts are played again with the same random numbers. Samples are held, and weighed by their change in
    probability, so that the noise of this is nearly the estimator's own, and cancels.
    """
    losses = _losses(played)
    others = (losses.sum(1, keepdims=True) - losses) / (UNIT - 1) * (subject.episodes.baseline != "none")

    def weighted_losses() -> np.ndarray:
        held = [Held(each) for each in noted]
        again = _losses(subject.play(names, len(held), held))
        return ((again - others) * np.exp([each.log_ratio for each in held]).reshape(-1, UNIT)).mean(1)

    ahead, behind = subject.around(direction, _SAMPLED_STEP, weighted_losses)
    return (ahead - behind) / (2 * _SAMPLED_STEP)


def _losses(played: Sequence[Episode]) -> np.ndarray:
    return np.reshape([each.values["loss"] for each in played], (-1, UNIT))


def _margins(gradient: np.ndarray) -> np.ndarray:
    """A floor keeps a value that is near zero from needing samples without end."""
    return np.maximum(MARGIN * np.maximum(np.abs(gradient), np.abs(gradient).max() / 2), 1e-3)


def _needed(z: float, spreads: np.ndarray, margins: np.ndarray) -> list[int]:
    sizes = np.nan_to_num((2 * z * spreads / margins) ** 2, nan=0.0, posinf=1e18)
    return [max(MIN_BATCHES, math.ceil(size)) for size in sizes]


def _verdict(
    name: str, mean: float, truth: float, half_width: float, margin: float, count: int, needed: int, sampled: bool
) -> Check:
    error = abs(mean - truth)
    # The finite difference has an error of its own, which would show where the estimator has next to no noise.
    slack = (0.2 if sampled else 1e-4) * margin
    detail = (
        f"over {count:,} batches the estimator's mean is {mean:.4g} ± {half_width:.2g}; the gradient is {truth:.4g}"
    )
    if sampled:  # both are estimates from the same rollouts, so only their difference is known this closely
        detail = (
            f"over {count:,} batches the estimator's mean, about {mean:.2g}, is {mean - truth:.2g} ± {half_width:.2g} "
            "from a finite difference on the same rollouts"
        )
    facts: dict[str, object] = {"method": "paired sampling" if sampled else "sampling", "batches": count}
    facts |= {"estimate": mean, "gradient": truth, "half_width": float(half_width), "margin": float(margin)}
    if not error <= half_width + slack:
        return Check(f"bias {name}", "failed", detail, facts)
    if error + half_width <= margin:
        return Check(f"bias {name}", "passed", detail, facts)
    needed = max(needed, math.ceil(1.5 * count))
    detail += f". A bias of {margin:.2g} could hide in that noise: set data.gradcheck_batches={needed}."
    return Check(f"bias {name}", "inconclusive", detail, facts | {"batches_needed": needed})
