"""Schedule-free AdamW (Defazio et al. 2024). Settings and results are those of the schedulefree package."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from mlrun.autograd import Tensor, maximum, where
from mlrun.optim.dtypes import slot_dtype
from mlrun.optim.rules import Hyper, Rule, Slots, decayed
from mlrun.settings import Fraction, NonNegative, Positive, SettingError


@dataclass(frozen=True, kw_only=True)
class ScheduleFree(Rule):
    """The steps move `z`, and their weighted `average` is evaluated. Gradients are taken between the two."""

    name = "schedule_free"
    evaluated = "average"
    hints: ClassVar = Rule.hints | {"warmup_steps": "Did you mean 'scheduler.warmup_steps'?"}
    lr: NonNegative = 2.5e-3
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """The average's share in the point where gradients are taken, and the decay of the squared gradient's mean."""
    eps: Positive = 1e-8
    """Added to the denominator."""
    r: NonNegative = 0.0
    """A step's weight in the average grows as its number to this power."""
    weight_lr_power: NonNegative = 2.0
    """That weight also grows as the highest rate so far to this power."""

    def __post_init__(self) -> None:
        if not self.betas[0]:
            raise SettingError("betas", "must begin with a number above 0.")

    def init(self, weight: np.ndarray) -> dict[str, np.ndarray]:
        square = np.zeros(weight.shape, slot_dtype(weight))
        return {"z": weight, "average": weight, "exp_avg_sq": square, "lr_max": np.zeros(()), "total": np.zeros(())}

    def scalars(self, step: int) -> dict[str, float]:
        first, second = self.betas
        moments = {"beta2": second, "intake2": 1 - second, "unbias": 1 / (1 - second ** (step + 1)), "eps": self.eps}
        return {"beta1": first, "reach": 1 - 1 / first, "recency": (step + 1) ** self.r, **moments}

    def apply(self, weight: Tensor, grad: Tensor, slots: Slots, hyper: Hyper) -> tuple[Tensor, Slots]:
        lr = hyper["lr"]
        lr_max = maximum(slots["lr_max"], lr)
        importance = lr_max**self.weight_lr_power * hyper["recency"]
        total = slots["total"] + importance
        share = importance / where(total > 0, total, 1)  # of this step in the average
        square = slots["exp_avg_sq"] * hyper["beta2"] + grad * grad * hyper["intake2"]
        direction = decayed(grad / ((square * hyper["unbias"]).sqrt() + hyper["eps"]), weight, hyper)
        weight = weight + (slots["z"] - weight) * share + direction * (((1 - share) * hyper["beta1"] - 1) * lr)
        z = slots["z"] - direction * lr
        average = weight + (z - weight) * hyper["reach"]
        return weight, {"z": z, "average": average, "exp_avg_sq": square, "lr_max": lr_max, "total": total}
