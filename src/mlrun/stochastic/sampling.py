"""Ops that sample. A score-function op sends back weight x d(log-probability), whatever gradient reaches it."""

import inspect
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from mlrun.stochastic.basic import as_real, grad_for
from mlrun.stochastic.ops import GradInType, Op, OpCtx
from mlrun.stochastic.runs import CALL, CallID, StreamKey

Outcomes = Sequence[tuple[int, float]]  # each value with its probability
_MAX_RATE = 1e18  # NumPy's limit


class ScoreOp(Op[Any]):
    """A sampler trained by the score function. Define `sample` and `score`; a call also takes `key`, for its stream."""

    _passes_gradient = False

    def sample(self, rng: np.random.Generator, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} needs sample(self, rng, ...)")

    def score(self, value: Any, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The derivative of the log-probability of `value`, by the name of each parameter that has one."""
        raise NotImplementedError(f"{type(self).__name__} needs score(self, value, ...)")

    def log_prob(self, value: Any, /, *args: Any, **kwargs: Any) -> float | None:
        """Optional. With it, `mlrun gradcheck` needs far fewer samples. A constant term may be left out."""
        return None

    def _outcomes(self, *args: Any, **kwargs: Any) -> Outcomes | None:
        """All that `sample` can give, where that is few enough to list."""
        return None

    def _signature(self) -> inspect.Signature:
        signature = inspect.signature(self.sample)
        parameters = list(signature.parameters.values())[1:]
        if any(each.name == "key" or each.kind is each.VAR_POSITIONAL for each in parameters):
            raise TypeError(f"{type(self).__name__} needs sample(self, rng, ...) with named parameters, none `key`")
        return signature.replace(parameters=parameters)

    async def forward(self, *args: Any, key: StreamKey = None, **kwargs: Any) -> Any:
        call = CALL.get()
        assert call is not None
        run = call._run
        stream = run.stream(self.name, key)
        draw = (*stream.place, stream.draws)
        call._kept = {"draw": draw}
        value = self.sample(stream.generator, *args, **kwargs)
        if run.chooser is None:
            return value
        # These methods describe the sampler of their own class, and not that of a subclass.
        owner = next(cls for cls in type(self).__mro__ if "sample" in vars(cls))
        return run.chooser.choose(
            draw,
            value,
            lambda: self._outcomes(*args, **kwargs) if "_outcomes" in vars(owner) else None,
            lambda held: self.log_prob(held, *args, **kwargs) if "log_prob" in vars(owner) else None,
        )

    @classmethod
    def backward(
        cls, ctx: OpCtx, input_args: list[Any], input_kwargs: dict[str, Any], grad_output: Any, call_id: CallID
    ) -> GradInType:
        op, (run, index) = ctx.op, call_id
        assert isinstance(op, ScoreOp)
        call, grads = run.calls[index], dict.fromkeys(input_kwargs)
        input_kwargs.pop("key", None)
        scores = op.score(call.value, **input_kwargs)
        for name, score in scores.items():
            if name in input_kwargs:
                grads[name] = grad_for(input_kwargs[name], as_real(score) * run.weight)
            elif name not in op._signature().parameters:
                raise ValueError(f"score gives '{name}', which is not a parameter of sample")
        for name in grads.keys() - scores.keys() if run.is_episode else ():
            if getattr(call._kwargs[name], "_varies", False):
                raise ValueError(f"score gives nothing for '{name}', which changes with the weights")
        return [], grads


def _one_of(first: str, one: Any, second: str, other: Any) -> Any:
    if (one is None) == (other is None):
        raise TypeError(f"give either {first} or {second}=")
    return as_real(other if one is None else one)


def _require(holds: Any, name: str, rule: str, value: Any) -> None:
    if holds is not True and not np.all(holds):
        raise ValueError(f"{name} must be {rule}, not {np.asarray(value)[~np.asarray(holds)].flat[0]}")


def _log_product(chances: np.ndarray) -> float:
    return float(np.log(chances).sum()) if chances.all() else -math.inf


def _exp(x: Any) -> Any:
    return math.exp(min(x, 700.0)) if type(x) is float else np.exp(np.minimum(x, 700.0))


class Bernoulli(ScoreOp):
    """0 or 1, from `probs` or `logits=`. An array gives independent draws."""

    def _probs(self, probs: Any, logits: Any) -> Any:
        given = _one_of("probs", probs, "logits", logits)
        if probs is None:
            _require(given == given, "logits", "numbers", given)
            return 1 / (1 + _exp(-given))
        _require((given >= 0) & (given <= 1), "probs", "from 0 to 1 (logits= has no limits)", given)
        return given

    def sample(self, rng: np.random.Generator, /, probs: Any = None, *, logits: Any = None) -> Any:
        p = self._probs(probs, logits)
        return int(rng.random() < p) if type(p) is float else (rng.random(p.shape) < p).astype(np.int64)

    def score(self, value: Any, /, probs: Any = None, *, logits: Any = None) -> dict[str, Any]:
        p = self._probs(probs, logits)
        return {"logits": value - p} if probs is None else {"probs": 1 / (p - (1 - value))}

    def log_prob(self, value: Any, /, probs: Any = None, *, logits: Any = None) -> float:
        p = self._probs(probs, logits)
        return _log_product(np.where(value, p, 1 - p))

    def _outcomes(self, probs: Any = None, *, logits: Any = None) -> Outcomes | None:
        p = self._probs(probs, logits)
        return [(0, 1 - p), (1, p)] if type(p) is float else None


class Categorical(ScoreOp):
    """An index along the last axis, from `probs` (scaled to sum to 1) or `logits=` (-inf rules a choice out)."""

    def _probs(self, probs: Any, logits: Any) -> np.ndarray:
        given = _one_of("probs", probs, "logits", logits)
        if type(given) is float or not given.size:
            raise ValueError("a Categorical needs a list or array, with an entry for each choice")
        if probs is None:
            top = given.max(-1, keepdims=True)
            _require(np.isfinite(top), "the largest logit", "finite", top)
            given = np.exp(given - top)
        else:
            _require((given >= 0) & (given < np.inf), "probs", "0 or more (logits= has no limits)", given)
            _require(given.sum(-1) > 0, "the sum of probs", "above 0", given.sum(-1))
        return given / given.sum(-1, keepdims=True)

    def sample(self, rng: np.random.Generator, /, probs: Any = None, *, logits: Any = None) -> Any:
        ends = self._probs(probs, logits).cumsum(-1)
        index = (ends <= rng.random((*ends.shape[:-1], 1)) * ends[..., -1:]).sum(-1)
        return index if index.ndim else int(index)

    def score(self, value: Any, /, probs: Any = None, *, logits: Any = None) -> dict[str, Any]:
        p = self._probs(probs, logits)
        chosen = np.arange(p.shape[-1]) == np.asarray(value)[..., None]
        if probs is None:
            return {"logits": chosen - p}
        return {"probs": (chosen / np.where(chosen, p, 1) - 1) / as_real(probs).sum(-1, keepdims=True)}

    def log_prob(self, value: Any, /, probs: Any = None, *, logits: Any = None) -> float:
        p = self._probs(probs, logits)
        return _log_product((p * (np.arange(p.shape[-1]) == np.asarray(value)[..., None])).sum(-1))

    def _outcomes(self, probs: Any = None, *, logits: Any = None) -> Outcomes | None:
        p = self._probs(probs, logits)
        return list(enumerate(p.tolist())) if p.ndim == 1 else None


class Poisson(ScoreOp):
    """A count, from `rate` or `log_rate=`. An array gives independent draws."""

    def _rate(self, rate: Any, log_rate: Any) -> Any:
        given = _one_of("rate", rate, "log_rate", log_rate)
        given = _exp(given) if rate is None else given
        _require((given >= 0) & (given <= _MAX_RATE), "the rate", f"from 0 to {_MAX_RATE:g}", given)
        return given

    def sample(self, rng: np.random.Generator, /, rate: Any = None, *, log_rate: Any = None) -> Any:
        return rng.poisson(self._rate(rate, log_rate))

    def score(self, value: Any, /, rate: Any = None, *, log_rate: Any = None) -> dict[str, Any]:
        mean = self._rate(rate, log_rate)
        return {"log_rate": value - mean} if rate is None else {"rate": value / (mean + (mean == 0)) - 1}

    def log_prob(self, value: Any, /, rate: Any = None, *, log_rate: Any = None) -> float:
        mean = self._rate(rate, log_rate)
        with np.errstate(divide="ignore"):
            return float(np.sum(value * np.log(np.where(value, mean, 1.0)) - mean))

    def _outcomes(self, rate: Any = None, *, log_rate: Any = None) -> Outcomes | None:
        mean = self._rate(rate, log_rate)
        if type(mean) is not float or mean > 1000:
            return None
        counts = range(int(mean + 10 * math.sqrt(mean) + 20))
        return [(k, math.exp(k * math.log(mean) - mean - math.lgamma(k + 1))) for k in counts] if mean else [(0, 1.0)]


class Normal(ScoreOp):
    """A real number, from `mean` and `std` or `log_std=`. Arrays broadcast, and give independent draws.

    The pathwise estimator needs a derivative all the way to the loss. For a black box, use `estimator="score"`.
    """

    def __init__(self, estimator: Literal["pathwise", "score"] = "pathwise") -> None:
        if estimator not in ("pathwise", "score"):
            raise ValueError(f'estimator must be "pathwise" or "score", not {estimator!r}')
        self._passes_gradient = estimator == "pathwise"

    def _std(self, std: Any, log_std: Any) -> Any:
        given = _one_of("std", std, "log_std", log_std)
        given = _exp(given) if std is None else given
        _require((given > 0) & (given < math.inf), "std", "above 0 and finite", given)
        return given

    def sample(self, rng: np.random.Generator, /, mean: Any, std: Any = None, *, log_std: Any = None) -> Any:
        mean = as_real(mean)
        _require(abs(mean) < math.inf, "mean", "finite", mean)
        return rng.normal(mean, self._std(std, log_std))

    def score(self, value: Any, /, mean: Any, std: Any = None, *, log_std: Any = None) -> dict[str, Any]:
        scale = self._std(std, log_std)
        noise = (value - as_real(mean)) / scale
        spread = {"log_std": noise**2 - 1} if std is None else {"std": (noise**2 - 1) / scale}
        return {"mean": noise / scale, **spread}

    def log_prob(self, value: Any, /, mean: Any, std: Any = None, *, log_std: Any = None) -> float | None:
        if self._passes_gradient:  # the sample has to move with its parameters
            return None
        scale = self._std(std, log_std)
        return float(np.sum(-0.5 * ((value - as_real(mean)) / scale) ** 2 - np.log(scale)))

    @classmethod
    def backward(
        cls, ctx: OpCtx, input_args: list[Any], input_kwargs: dict[str, Any], grad_output: Any, call_id: CallID
    ) -> GradInType:
        if not ctx.op._passes_gradient:
            return super().backward(ctx, input_args, input_kwargs, grad_output, call_id)
        offset = ctx.get(call_id, "output").value - as_real(input_kwargs["mean"])
        grad = as_real(grad_output) + 0 * offset  # in the sample's shape
        if input_kwargs.get("std") is None:
            pulled = {"mean": grad, "log_std": grad * offset}
        else:
            pulled = {"mean": grad, "std": grad * offset / as_real(input_kwargs["std"])}
        return [], {name: grad_for(each, pulled.get(name)) for name, each in input_kwargs.items()}
