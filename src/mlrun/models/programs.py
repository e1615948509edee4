"""`poisson`, `corridor` and `variational`: stochastic programs whose best weights are known exactly."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import numpy as np

from mlrun import nn, stochastic
from mlrun.models.builtin import ModelSettings
from mlrun.settings import Range, SettingError
from mlrun.stochastic import CallID, GradInType, Op, OpCtx, ParamOp, Program

Moderate = Annotated[float, Range(at_least=-1e6, at_most=1e6)]
Scale = Annotated[float, Range(at_least=1e-6, at_most=1e6)]
_HALF_LOG_TAU = 0.5 * math.log(math.tau)


@dataclass(frozen=True, kw_only=True)
class ProgramSettings(ModelSettings):
    def build(self, input_shape: Sequence[int], num_outputs: int) -> nn.Module:
        raise SettingError("model", f"is {self.name}, a stochastic program, which reads no data. Set data=rollouts.")

    def program(self) -> Program:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Poisson(ProgramSettings):
    name = "poisson"
    rate: Scale = 5.0
    """The rate at the start."""
    target: Annotated[int, Range(at_least=0, at_most=10**6)] = 10
    """The count to come near."""

    def program(self) -> Program:
        return PoissonTarget(self.rate, self.target)


class PoissonTarget(Program):
    """Finds the rate whose counts come nearest to a target: for 10, that is 9.668715."""

    def __init__(self, rate: float, target: int) -> None:
        self.log_rate, self.count, self.target = ParamOp(math.log(rate)), stochastic.Poisson(), target

    async def rollout(self) -> dict[str, Any]:
        log_rate = await self.log_rate()
        count = await self.count(log_rate=log_rate)
        return {"loss": abs(count.value - self.target), "rate": math.exp(log_rate.value)}

    def expected_loss(self) -> float:
        log_rate = self.log_rate.value
        rate = math.exp(log_rate)
        short = sum((self.target - k) * math.exp(k * log_rate - rate - math.lgamma(k + 1)) for k in range(self.target))
        return rate - self.target + 2 * short


@dataclass(frozen=True, kw_only=True)
class Corridor(ProgramSettings):
    name = "corridor"
    p_right: Annotated[float, Range(above=0, below=1)] = 0.05
    """The probability of moving right, at the start."""
    max_moves: Annotated[int, Range(at_least=1, at_most=10**5)] = 200
    """Ends an episode that has not reached the goal."""

    def program(self) -> Program:
        return ShortCorridor(self.p_right, self.max_moves)


class ShortCorridor(Program):
    """Sutton and Barto's example 13.1: three states that look alike, and in the second the actions are swapped.

    The loss is the number of moves to the goal. It is least when going right has probability 2 - sqrt(2).
    """

    NEXT = ((0, 1), (2, 0), (1, 3))  # by state, then by action: left, right
    GOAL = 3

    def __init__(self, p_right: float, max_moves: int) -> None:
        self.logit, self.go_right = ParamOp(math.log(p_right / (1 - p_right))), stochastic.Bernoulli()
        self.max_moves = max_moves

    async def rollout(self) -> dict[str, Any]:
        logit, state, moves = await self.logit(), 0, 0
        while state != self.GOAL and moves < self.max_moves:
            action = await self.go_right(logits=logit)
            state, moves = self.NEXT[state][action.value], moves + 1
        return {"loss": moves, "p_right": _sigmoid(logit.value)}

    def expected_loss(self) -> float:
        p, moves = _sigmoid(self.logit.value), np.zeros(self.GOAL + 1)
        left, right = np.transpose(self.NEXT)
        for _ in range(self.max_moves):
            moves[: self.GOAL] = 1 + (1 - p) * moves[left] + p * moves[right]
        return float(moves[0])


def _sigmoid(x: float) -> float:
    return 0.5 + 0.5 * math.tanh(x / 2)


@dataclass(frozen=True, kw_only=True)
class Variational(ProgramSettings):
    name = "variational"
    observations: tuple[Moderate, ...] = (1.0, 2.0, 3.0)
    """The values whose mean is inferred."""
    mean: Moderate = 0.0
    """Of the fitted Normal, at the start."""
    std: Scale = 1.0
    """Of the fitted Normal, at the start."""
    estimator: Literal["pathwise", "score"] = "pathwise"
    """How the gradient passes through the sample."""

    def program(self) -> Program:
        return NormalFit(self.observations, self.mean, self.std, self.estimator)


class NegativeELBO(Op[float]):
    """For one sample z: -log p(z, observations), less the entropy of the Normal that z came from."""

    def __init__(self, observations: Sequence[float]) -> None:
        self.centres = (0.0, *observations)  # the prior's term has the form of an observation's

    async def forward(self, z: float, log_std: float) -> float:
        surprise = sum(0.5 * (z - centre) ** 2 + _HALF_LOG_TAU for centre in self.centres)
        return surprise - (log_std + 0.5 + _HALF_LOG_TAU)

    @classmethod
    def backward(
        cls, ctx: OpCtx, input_args: list[Any], input_kwargs: dict[str, Any], grad_output: Any, call_id: CallID
    ) -> GradInType:
        assert isinstance(ctx.op, NegativeELBO)
        slope = sum(input_kwargs["z"] - centre for centre in ctx.op.centres)
        return [], {"z": grad_output * slope, "log_std": -grad_output}


class NormalFit(Program):
    """Fits a Normal to the posterior of a mean, with prior N(0, 1) and unit noise. For 1, 2, 3 it is N(1.5, 0.5^2)."""

    def __init__(
        self, observations: Sequence[float], mean: float, std: float, estimator: Literal["pathwise", "score"]
    ) -> None:
        self.mean, self.log_std = ParamOp(mean), ParamOp(math.log(std))
        self.z, self.negative_elbo = stochastic.Normal(estimator), NegativeELBO(observations)

    async def rollout(self) -> dict[str, Any]:
        mean, log_std = await self.mean(), await self.log_std()
        loss = await self.negative_elbo(await self.z(mean, log_std=log_std), log_std)
        return {"loss": loss, "mean": mean, "std": math.exp(log_std.value), "elbo": -loss.value}

    def expected_loss(self) -> float:
        mean, log_std = self.mean.value, self.log_std.value
        squares = [(mean - centre) ** 2 + math.exp(2 * log_std) for centre in self.negative_elbo.centres]
        return sum(0.5 * square + _HALF_LOG_TAU for square in squares) - (log_std + 0.5 + _HALF_LOG_TAU)
