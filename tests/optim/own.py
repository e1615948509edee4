"""A user's own rules, schedules and models, named by `_target_` in the tests beside this file."""

import itertools
from dataclasses import dataclass

import numpy as np

from mlrun.optim import Rule, Schedule


class Whitened(Rule):
    """It uses all that a rule can: slots of other shapes, products, reductions, scalars and evaluated weights."""

    beta: float = 0.9
    horizon: int = 1
    evaluated = "mean"

    def init(self, weight):
        return {"mean": weight} | ({"gram": np.eye(len(weight))} if weight.ndim == 2 else {})

    def scalars(self, step):
        return {"share": 1 / min(step + 1, 4), "fade": 1 - step / (self.horizon + 100)}

    def apply(self, weight, grad, slots, hyper):
        new = {}
        if weight.ndim == 2:
            gram = new["gram"] = slots["gram"] * self.beta + grad @ grad.T
            grad = gram @ grad / gram.abs().max() - grad.mean(0, keepdims=True) / 2
        weight = weight - grad * (hyper["lr"] * hyper["fade"])
        return weight, new | {"mean": slots["mean"] + (weight - slots["mean"]) * hyper["share"]}


@dataclass(frozen=True, kw_only=True)
class InverseRoot(Schedule):
    scale: float = 10.0

    def rate(self, tick, lr, horizon):
        return lr / (1 + tick / self.scale) ** 0.5


_CALLS = itertools.count()


class WithInit(Rule):
    def __init__(self, beta=0.9):
        self.beta = beta


class Uncorrected(Rule):
    def scalars(self, step):
        return {"correction": 1 - 0.9**step}

    def apply(self, weight, grad, slots, hyper):
        return weight - grad / hyper["correction"] * hyper["lr"], {}


class Misnamed(Schedule):
    def get_lr(self, tick):
        return 0.1


class Faulty(Rule):
    fault: str = ""
    untyped = 0.5

    def init(self, weight):
        if self.fault == "anchor":
            return {"sum": weight.copy()}
        return {"ema" if self.fault == "reserved" else "sum": np.zeros(weight.shape)}

    def apply(self, weight, grad, slots, hyper):
        new = weight - grad * hyper["lr"]
        return {
            "branch": lambda: (new if grad.sum() > 0 else weight, {}),
            "numpy": lambda: (weight - np.sign(grad) * hyper["lr"], {}),
            "no slots": lambda: new,
            "unknown slot": lambda: (new, {"total": grad}),
            "shape": lambda: (new, {"sum": grad.sum()}),
            "own rate": lambda: (weight - grad * self.lr, {}),
            "assigned": lambda: (slots.update(sum=grad) or new, {}),
            "unreturned": lambda: (new - slots["sum"], {}),
            "anchor": lambda: (new - (weight - slots["sum"]) * 0.01, {}),
            "step": lambda: (new / hyper["step"], {}),
            "always decays": lambda: (new - weight * hyper["weight_decay"], {}),
            "own decay": lambda: (new - weight * self.weight_decay, {}),
            "counter": lambda: (new * (1 + next(_CALLS)), {}),
        }.get(self.fault, lambda: (new, {}))()


class FaultySchedule(Schedule):
    fault: str = ""

    def decay_start(self, horizon):
        return horizon // 2 if self.fault == "early decay" else None

    def rate(self, tick, lr, horizon):
        if self.fault == "factor":
            return 0.5**tick
        if self.fault == "early decay":
            return lr * (1 - tick / horizon)
        if self.fault == "counter":
            return lr / (1 + next(_CALLS))
        return lr * (1 - 2 * tick / horizon) if self.fault == "negative" else lr / (horizon - 1 - tick)


def torch_mlp(hidden):
    from torch import nn

    first, second = hidden
    layers = nn.Linear(64, first), nn.Tanh(), nn.Linear(first, second), nn.Tanh(), nn.Linear(second, 10)
    return nn.Sequential(nn.Flatten(), *layers)


class Cancelling(Rule):
    """Its step is the rounding error of a sum, which differs with the order of the terms."""

    def apply(self, weight, grad, slots, hyper):
        error = grad.sum() - (grad * 3).sum() / 3
        return weight - error.sign() * hyper["lr"], {}
