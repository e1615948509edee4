"""Plays a program's rollouts, and turns them into the rows that an engine trains on."""

import logging
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mlrun.stochastic.autodiff import ModuleOp, cotangents
from mlrun.stochastic.estimators import BASELINES, Baseline, estimate, single
from mlrun.stochastic.ops import UNFINISHED, OpResult
from mlrun.stochastic.program import Program, trained_ops
from mlrun.stochastic.runner import RolloutError, Runner, blame
from mlrun.stochastic.runs import RunID, Seed
from mlrun.stochastic.surrogate import Row, Site

log = logging.getLogger(__name__)

_PROBE_ROUNDS = (1, 8, 64)


class Episode(NamedTuple):
    number: int
    run: RunID
    loss: Any  # as it was returned: a number or a result
    values: dict[str, float]  # the loss and all else to log


class Episodes:
    """`reserved` are the names that a rollout may not log."""

    def __init__(self, program: Program, runner: Runner, baseline: Baseline, reserved: Collection[str]) -> None:
        self.program, self.baseline, self._runner, self._reserved = program, baseline, runner, reserved
        self.ops = trained_ops(program)
        self._op_ids = set(map(id, self.ops.values()))
        self.sites: dict[int, Site] = {}  # by the op's id
        self.logged: dict[str, None] = {}
        self._warned: set[str] = set()

    def probe(self, seed: int) -> None:
        """Learns the shapes of the trained ops' calls and the names that are logged, from a few rollouts."""
        sites = {id(op): Site(op, op._run(op.example, {})) for op in self.ops.values() if op.example is not None}
        reached: set[int] = set()
        for count in _PROBE_ROUNDS:
            for episode in self.play((seed, "probe", count), count):
                self.logged |= dict.fromkeys(episode.values)
                for call in episode.run.calls:
                    if isinstance(call.op, ModuleOp) and id(call.op) not in sites and call.value is not UNFINISHED:
                        sites[id(call.op)] = Site(call.op, call.op.ctx.get(call.call_id, "tape"))
                reached |= {id(call.op) for call in self._backward(episode, 1.0, 1.0)}
            if not (missed := [op for op in self.ops.values() if id(op) not in reached]):
                break
        tried = f"in {sum(_PROBE_ROUNDS)} trial rollouts"
        if len(missed) == len(self.ops):
            raise ValueError(
                f"no gradient reached {missed[0].name} {tried}. Pass its result itself, not its .value, to a sampling "
                "op, or through differentiable ops to the loss."
            )
        for op in missed:
            if id(op) not in sites:
                raise ValueError(
                    f"{op.name} was not called {tried}. Give its arguments as ModuleOp(..., example=(x,))."
                )
            log.warning("No gradient reached %s %s.", op.name, tried)
        self.sites = {id(op): sites[id(op)] for op in self.ops.values()}

    def play(self, seed: Seed, count: int, choosers: Sequence[Any] = ()) -> list[Episode]:
        runs = [RunID((*seed, number), is_episode=True) for number in range(count)]
        for run, chooser in zip(runs, choosers, strict=False):
            run.chooser = chooser
        returned = self._runner.gather(self.program.rollout, runs)
        return [self._episode(number, *pair) for number, pair in enumerate(zip(runs, returned, strict=True))]

    def weights(self, losses: Sequence[float]) -> np.ndarray:
        """Of each rollout's scores, before the mean over the batch."""
        return BASELINES[self.baseline](np.array(losses))

    def batch_rows(self, batch: Sequence[Episode]) -> list[list[Row]]:
        """For each site, the rows whose gradients sum to the estimate for the batch's mean loss."""
        weights = self.weights([episode.values["loss"] for episode in batch]) / len(batch)
        return self.rows(batch, weights.tolist(), [1 / len(batch)] * len(batch))

    def rows(self, batch: Sequence[Episode], weights: Sequence[float], shares: Sequence[float]) -> list[list[Row]]:
        rows: dict[int, list[Row]] = {key: [] for key in self.sites}
        for episode, weight, share in zip(batch, weights, shares, strict=True):
            for call in self._backward(episode, weight, share):
                tape = call.op.ctx.get(call.call_id, "tape")
                try:
                    rows[id(call.op)].append(self.sites[id(call.op)].row(tape, cotangents(tape, call.grad)))
                except ValueError as error:
                    raise RolloutError(episode.number, f"op '{call.op.name}': {error}") from error
            episode.run.close()
        return list(rows.values())

    def _backward(self, episode: Episode, weight: float, share: float) -> list[OpResult]:
        """The calls of trained ops that a gradient reached."""
        try:
            reached = estimate(episode.run, episode.loss, weight, share)
        except Exception as error:
            raise RolloutError(episode.number, blame(episode.run, error, "the backward of ")) from error
        for call in episode.run.calls:
            if call._varies and call.grad is None and call.op.name not in self._warned and "draw" in (call._kept or ()):
                self._warned.add(call.op.name)
                log.warning(
                    "No gradient reached a sample of '%s'. If the loss depends on its .value, the estimate is biased: "
                    'use estimator="score".',
                    call.op.name,
                )
        trained = [call for call in reached if call.op._trained]
        for call in trained:
            if id(call.op) not in self._op_ids:
                raise RolloutError(episode.number, _STRAY.format(call.op.name))
        return trained

    def _episode(self, number: int, run: RunID, returned: Any) -> Episode:
        named = returned if isinstance(returned, Mapping) else {"loss": returned}
        if "loss" not in named:
            raise RolloutError(number, f"the rollout returned {list(named)}, and needs a 'loss' to minimise.")
        values = {}
        for name, value in {"loss": None, **named}.items():
            if not isinstance(name, str) or name in self._reserved or "/" in name:
                raise RolloutError(number, f"the rollout cannot log {name!r}: the log uses that, or '/'. Rename it.")
            try:
                values[name] = single(value.value if isinstance(value, OpResult) else value)
            except (TypeError, ValueError):
                raise RolloutError(number, f"the rollout's '{name}' must be one number, not {value!r:.80}.") from None
        loss = named["loss"]
        if isinstance(loss, OpResult) and loss._run is not run:
            raise RolloutError(number, "the loss is a result of another rollout. Keep no result in the program.")
        if not math.isfinite(values["loss"]):
            origin = f", from op '{loss.op.name}'," if isinstance(loss, OpResult) else ""
            raise RolloutError(number, f"the loss{origin} is {values['loss']}. Keep it finite, or lower optimizer.lr.")
        return Episode(number, run, loss, values)


_STRAY = "op '{}' has weights but is no attribute of the program, so they would not be trained. Make it in __init__."
