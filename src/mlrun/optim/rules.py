"""Each optimizer, written once as Tensor arithmetic. Settings and results are those of torch.optim."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from mlrun.autograd import Tensor, maximum, where
from mlrun.optim.dtypes import slot_dtype
from mlrun.settings import Fraction, Index, NonNegative, Positive, SettingError

Slots = dict[str, Tensor]
# Floats in a hand-written loop, and scalar Tensors while tracing. "weight_decay" is None where it is off.
Hyper = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Group:
    """Settings for the parameters whose path matches a glob, or that have a number of axes, or both."""

    match: str | None = None
    """A glob over paths such as `head.0.weight`. A weight that layers share has one path, the first."""
    ndim: Index | None = None
    """Picks the parameters that have this many axes. With `match`, both must hold."""
    lr_scale: NonNegative | None = None
    """Multiplies the scheduled rate."""
    weight_decay: NonNegative | None = None
    """Replaces the optimizer's."""
    frozen: bool | None = None
    """Stops their updates. BatchNorm's running statistics still move."""
    optimizer: Any = None
    """Another optimizer for them: a name, or keys like those of the section. See docs/optimizers.md."""

    def __post_init__(self) -> None:
        if self.match is None and self.ndim is None:
            raise SettingError("match", "is missing. A group picks parameters by match, by ndim, or by both.")


@dataclass(frozen=True, kw_only=True)
class Rule:
    """An optimizer: its settings as fields, the state that it keeps, and the update of one parameter."""

    name: ClassVar[str]
    hints: ClassVar = {"learning_rate": "Did you mean 'lr'?"}
    # The slot that holds the weights for validation, test, prediction and export, if those are not the trained ones.
    evaluated: ClassVar[str | None] = None
    lr: NonNegative = 1e-3
    """The learning rate, which the schedule starts from."""
    weight_decay: NonNegative = 0.0
    """Pulls the weights towards 0."""
    groups: tuple[Group, ...] = ()
    """Settings for some of the parameters, as in `[{ndim: 1, weight_decay: 0}]`. Where groups overlap, the later one
    wins key by key."""

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)

    @property
    def slots(self) -> tuple[str, ...]:
        """The names of the arrays that `init` makes, unless it is overridden."""
        return ()

    @property
    def fallback(self) -> "Rule | None":
        """Makes this a rule for hidden matrices only, by naming the rule for all other parameters."""
        return None

    def init(self, weight: np.ndarray) -> dict[str, np.ndarray]:
        """One parameter's slots before its first update. They may have any shape, and take the weight's dtype."""
        return {name: np.zeros(weight.shape, slot_dtype(weight)) for name in self.slots}

    def scalars(self, step: int) -> dict[str, float]:
        """What `apply` needs, besides lr and weight_decay, after `step` updates. The host works these out exactly."""
        return {}

    def apply(self, weight: Tensor, grad: Tensor, slots: Slots, hyper: Hyper) -> tuple[Tensor, Slots]:
        """The new weight, and the slots that change."""
        raise NotImplementedError(f"{type(self).__name__} needs a method apply(self, weight, grad, slots, hyper)")

    def with_momentum(self, momentum: float) -> Self:
        """For a schedule that cycles it. A rule that has no momentum is unchanged."""
        if not hasattr(self, "momentum"):
            return self
        return dataclasses.replace(self, **{"momentum": momentum})  # type: ignore[arg-type]  # noqa: PIE804


def initial_slots(rule: Rule, weight: np.ndarray) -> dict[str, np.ndarray]:
    """Nothing of the right dtype is copied, so a slot may be the weight itself. Engines copy what they write to."""
    dtype = slot_dtype(weight)
    return {
        name: slot if slot is weight and slot.dtype == dtype else np.asarray(slot, dtype)
        for name, slot in rule.init(weight).items()
    }


def shrunk(weight: Tensor, hyper: Hyper) -> Tensor:
    """The weight after decoupled decay, as in AdamW."""
    return weight if hyper["weight_decay"] is None else weight * (1 - hyper["lr"] * hyper["weight_decay"])


def decayed(grad: Tensor, weight: Tensor, hyper: Hyper) -> Tensor:
    return grad if hyper["weight_decay"] is None else grad + weight * hyper["weight_decay"]


def norm(x: Tensor) -> Tensor:
    return (x * x).sum().sqrt()


@dataclass(frozen=True, kw_only=True)
class SGD(Rule):
    name = "sgd"
    momentum: NonNegative = 0.0
    """The share of the last step's direction that is kept."""
    dampening: Fraction = 0.0
    """The share of the gradient that is left out of the momentum."""
    nesterov: bool = False
    """Uses Nesterov momentum."""

    def __post_init__(self) -> None:
        if self.nesterov and (not self.momentum or self.dampening):
            raise SettingError("nesterov", "needs a momentum above 0 and no dampening.")

    @property
    def slots(self) -> tuple[str, ...]:
        return ("momentum_buffer",) if self.momentum else ()

    def scalars(self, step: int) -> dict[str, float]:
        # The first gradient enters the buffer whole.
        return {"momentum": self.momentum, "intake": 1 - self.dampening if step else 1.0}

    def apply(self, weight: Tensor, grad: Tensor, slots: Slots, hyper: Hyper) -> tuple[Tensor, Slots]:
        grad = decayed(grad, weight, hyper)
        if not self.momentum:
            return weight - grad * hyper["lr"], {}
        buffer = slots["momentum_buffer"] * hyper["momentum"] + (grad * hyper["intake"] if self.dampening else grad)
        direction = grad + buffer * hyper["momentum"] if self.nesterov else buffer
        return weight - direction * hyper["lr"], {"momentum_buffer": buffer}


@dataclass(frozen=True, kw_only=True)
class _Moments(Rule):
    """Running means of the gradient and its square, corrected for having started at zero."""

    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """The decay of the running means of the gradient and of its square."""
    eps: Positive = 1e-8
    """Added to the denominator."""

    @property
    def slots(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq")

    def scalars(self, step: int) -> dict[str, float]:
        first, second = self.betas
        root = math.sqrt(1 - second ** (step + 1))
        # Folding both corrections into two scalars saves a pass over each tensor.
        corrections = {"correction": root / (1 - first ** (step + 1)), "eps": self.eps * root}
        return {"intake1": 1 - first, "beta2": second, "intake2": 1 - second, **corrections}

    def with_momentum(self, momentum: float) -> Self:
        return dataclasses.replace(self, betas=(momentum, self.betas[1]))

    def _moments(self, grad: Tensor, slots: Slots, hyper: Hyper) -> Slots:
        return {
            "exp_avg": slots["exp_avg"] + (grad - slots["exp_avg"]) * hyper["intake1"],
            "exp_avg_sq": slots["exp_avg_sq"] * hyper["beta2"] + grad * grad * hyper["intake2"],
        }


@dataclass(frozen=True, kw_only=True)
class Adam(_Moments):
    name = "adam"
    decoupled: ClassVar[bool] = False
    amsgrad: bool = False
    """Divides by the largest second moment so far."""

    @property
    def slots(self) -> tuple[str, ...]:
        return (*super().slots, "max_exp_avg_sq") if self.amsgrad else super().slots

    def apply(self, weight: Tensor, grad: Tensor, slots: Slots, hyper: Hyper) -> tuple[Tensor, Slots]:
        if self.decoupled:
            weight = shrunk(weight, hyper)
        else:
            grad = decayed(grad, weight, hyper)
        new = self._moments(grad, slots, hyper)
        square = new["exp_avg_sq"]
        if self.amsgrad:
            square = new["max_exp_avg_sq"] = maximum(slots["max_exp_avg_sq"], square)
        return weight - new["exp_avg"] / (square.sqrt() + hyper["eps"]) * (hyper["lr"] * hyper["correction"]), new


@dataclass(frozen=True, kw_only=True)
class AdamW(Adam):
    name = "adamw"
    decoupled = True
    weight_decay: NonNegative = 0.01


@dataclass(frozen=True, kw_only=True)
class LAMB(_Moments):
    """Adam's step, with decay, rescaled to the norm of each tensor (You et al. 2020, algorithm 2)."""

    name = "lamb"
    eps: Positive = 1e-6
    weight_decay: NonNegative = 0.01

    def apply(self, weight: Tensor, grad: Tensor, slots: Slots, hyper: Hyper) -> tuple[Tensor, Slots]:
        new = self._moments(grad, slots, hyper)
        adam = new["exp_avg"] / (new["exp_avg_sq"].sqrt() + hyper["eps"]) * hyper["correction"]
        direction = decayed(adam, weight, hyper)
        size, length = norm(weight), norm(direction)
        usable = (size > 0) & (length > 0)
        trust = where(usable, size, 1) / where(usable, length, 1)
        return weight - direction * (trust * hyper["lr"]), new


@dataclass(frozen=True, kw_only=True)
class RMSprop(Rule):
    name = "rmsprop"
    lr: NonNegative = 1e-2
    alpha: Fraction = 0.99
    """The decay of the running mean of the squared gradient."""
    eps: Positive = 1e-8
    """Added to the denominator."""
    momentum: NonNegative = 0.0
    """The share of the last step's direction that is kept."""
    centered: bool = False
    """Divides by the gradient's standard deviation, not by its root mean square."""

    @property
    def slots(self) -> tuple[str, ...]:
        return ("square_avg", *["grad_avg"] * self.centered, *["momentum_buffer"] * bool(self.momentum))

    def scalars(self, step: int) -> dict[str, float]:
        return {"alpha": self.alpha, "intake": 1 - self.alpha, "eps": self.eps, "momentum": self.momentum}

    def apply(self, weight: Tensor, grad: Tensor, slots: Slots, hyper: Hyper) -> tuple[Tensor, Slots]:
        grad = decayed(grad, weight, hyper)
        square = slots["square_avg"] * hyper["alpha"] + grad * grad * hyper["intake"]
        new = {"square_avg": square}
        if self.centered:
            mean = new["grad_avg"] = slots["grad_avg"] + (grad - slots["grad_avg"]) * hyper["intake"]
            square = square - mean * mean
        direction = grad / (square.sqrt() + hyper["eps"])
        if self.momentum:
            direction = new["momentum_buffer"] = slots["momentum_buffer"] * hyper["momentum"] + direction
        return weight - direction * hyper["lr"], new


@dataclass(frozen=True, kw_only=True)
class Adagrad(Rule):
    name = "adagrad"
    slots = ("sum",)
    lr: NonNegative = 1e-2
    lr_decay: NonNegative = 0.0
    """The rate is divided by 1 plus this times the finished steps."""
    initial_accumulator_value: NonNegative = 0.0
    """Where the sum of squared gradients starts."""
    eps: Positive = 1e-10
    """Added to the denominator."""

    def scalars(self, step: int) -> dict[str, float]:
        # The initial value enters with the first gradient, so that the slot can start as untouched zeros.
        start = 0.0 if step else self.initial_accumulator_value
        return {"damping": 1 / (1 + step * self.lr_decay), "start": start, "eps": self.eps}

    def apply(self, weight: Tensor, grad: Tensor, slots: Slots, hyper: Hyper) -> tuple[Tensor, Slots]:
        grad = decayed(grad, weight, hyper)
        total = (slots["sum"] + hyper["start"] if self.initial_accumulator_value else slots["sum"]) + grad * grad
        return weight - grad / (total.sqrt() + hyper["eps"]) * (hyper["lr"] * hyper["damping"]), {"sum": total}


@dataclass(frozen=True, kw_only=True)
class Lion(Rule):
    """Steps by the sign of the momentum, mixed with the gradient (Chen et al. 2023, algorithm 2)."""

    name = "lion"
    slots = ("exp_avg",)
    lr: NonNegative = 1e-4
    betas: tuple[Fraction, Fraction] = (0.9, 0.99)
    """The momentum's share in the step's direction, and the momentum's decay."""

    def scalars(self, step: int) -> dict[str, float]:
        return {"mix": 1 - self.betas[0], "intake": 1 - self.betas[1]}

    def with_momentum(self, momentum: float) -> Self:
        return dataclasses.replace(self, betas=(momentum, self.betas[1]))

    def apply(self, weight: Tensor, grad: Tensor, slots: Slots, hyper: Hyper) -> tuple[Tensor, Slots]:
        mean = slots["exp_avg"]
        gap = grad - mean
        direction = (mean + gap * hyper["mix"]).sign()
        return shrunk(weight, hyper) - direction * hyper["lr"], {"exp_avg": mean + gap * hyper["intake"]}
