"""Adafactor: row and column statistics in place of a second moment. Settings and results are those of torch.optim."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np

from mlrun.autograd import Tensor, minimum
from mlrun.optim.rules import Hyper, Rule, Slots, norm, shrunk
from mlrun.settings import NonNegative, Positive, Range


@dataclass(frozen=True, kw_only=True)
class Adafactor(Rule):
    name = "adafactor"
    lr: NonNegative = 1e-2
    beta2_decay: Annotated[float, Range(at_most=0)] = -0.8
    """The newest squared gradient has a weight of the step's number to this power."""
    eps: tuple[Positive | None, Positive] = (None, 1e-3)
    """Floors for the gradient's root mean square (by default the dtype's own epsilon), and for the weight's."""
    d: Annotated[float, Range(at_least=1)] = 1.0
    """An update's root mean square is clipped to this."""

    def init(self, weight: np.ndarray) -> dict[str, np.ndarray]:
        if weight.dtype.kind == "c":
            raise ValueError("adafactor takes no complex weights; give them another optimizer in optimizer.groups")
        if len(weight.shape) < 2:
            return {"variance": np.zeros(weight.shape)}
        *batch, rows, columns = weight.shape
        return {"row_var": np.zeros((*batch, rows, 1)), "col_var": np.zeros((*batch, 1, columns))}

    def scalars(self, step: int) -> dict[str, float]:
        return {"intake": (step + 1) ** self.beta2_decay, "highest_lr": 1 / math.sqrt(step + 1)}

    def apply(self, weight: Tensor, grad: Tensor, slots: Slots, hyper: Hyper) -> tuple[Tensor, Slots]:
        least, square = self.eps[0] or float(np.finfo(weight.dtype).eps), grad * grad
        if weight.ndim < 2:
            means = {"variance": square}
        else:
            means = {"row_var": square.mean(-1, keepdims=True), "col_var": square.mean(-2, keepdims=True)}
        new = {name: slots[name] + (mean - slots[name]) * hyper["intake"] for name, mean in means.items()}
        if weight.ndim < 2:
            variance = new["variance"]
        else:
            variance = new["row_var"] / new["row_var"].mean(-2, keepdims=True).clip(min=least) * new["col_var"]
        direction = grad / variance.clip(min=least * least).sqrt()
        scale = _rms(weight).clip(min=self.eps[1]) / (_rms(direction) / self.d).clip(min=1)
        return shrunk(weight, hyper) - direction * minimum(scale * hyper["lr"], scale * hyper["highest_lr"]), new


def _rms(x: Tensor) -> Tensor:
    return norm(x) / math.sqrt(x.size)
