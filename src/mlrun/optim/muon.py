"""Muon: momentum that is made nearly orthogonal, for hidden matrices, with AdamW for all else."""

import math
from dataclasses import dataclass
from typing import Annotated, Literal

from mlrun.autograd import Tensor
from mlrun.optim.rules import AdamW, Hyper, Rule, Slots, norm, shrunk
from mlrun.settings import Fraction, NonNegative, Positive, Range, SettingError

# A dead unit's momentum would settle among the subnormal numbers, where a CPU's matrix products are many times slower.
_NEGLIGIBLE = 1e-30


@dataclass(frozen=True, kw_only=True)
class Muon(Rule):
    """As torch.optim.Muon, but it iterates in the weight's own dtype, and flattens a kernel's axes after the first."""

    name = "muon"
    slots = ("momentum_buffer",)
    weight_decay: NonNegative = 0.1
    momentum: Fraction = 0.95
    """The decay of the running mean of the gradient."""
    nesterov: bool = True
    """Uses Nesterov momentum."""
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315)
    """Of the Newton-Schulz iteration, which orthogonalizes the update."""
    ns_steps: Annotated[int, Range(at_least=1, below=100)] = 5
    """How many of those iterations to take."""
    eps: Positive = 1e-7
    """A floor for the norm that the update is divided by."""
    adjust_lr_fn: Literal["match_rms_adamw", "original"] = "match_rms_adamw"
    """Unlike torch's, the default makes steps as large as AdamW's, so that one `lr` suits both. With `original`, set
    `lr` near 0.02 and give `adamw_lr` its own value."""
    adamw_lr: NonNegative | None = None
    """The rate of AdamW, which trains all that is not a hidden matrix. By default, `lr`."""
    adamw_betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    """AdamW's `betas`."""
    adamw_eps: Positive = 1e-8
    """AdamW's `eps`."""

    def __post_init__(self) -> None:
        if self.adamw_lr and not self.lr:
            raise SettingError("lr", "is 0, and adamw_lr moves in proportion to it. Freeze the matrices instead.")

    @property
    def fallback(self) -> Rule:
        lr = self.lr if self.adamw_lr is None else self.adamw_lr
        return AdamW(lr=lr, weight_decay=self.weight_decay, betas=self.adamw_betas, eps=self.adamw_eps)

    def scalars(self, step: int) -> dict[str, float]:
        return {"momentum": self.momentum, "intake": 1 - self.momentum}

    def apply(self, weight: Tensor, grad: Tensor, slots: Slots, hyper: Hyper) -> tuple[Tensor, Slots]:
        buffer = slots["momentum_buffer"] + (grad - slots["momentum_buffer"]) * hyper["intake"]
        buffer = buffer.masked_fill(buffer.abs() < _NEGLIGIBLE, 0)
        matrix = (grad + (buffer - grad) * hyper["momentum"] if self.nesterov else buffer).flatten(1)
        rows, columns = matrix.shape
        direction = self._orthogonalized(matrix.T).T if rows > columns else self._orthogonalized(matrix)
        if self.adjust_lr_fn == "original":
            scale = math.sqrt(max(1, rows / columns))
        else:
            scale = 0.2 * math.sqrt(max(rows, columns))
        change = direction.reshape(weight.shape) * (hyper["lr"] * scale)
        return shrunk(weight, hyper) - change, {"momentum_buffer": buffer}

    def _orthogonalized(self, wide: Tensor) -> Tensor:
        """Newton-Schulz steps, which move every singular value towards 1."""
        a, b, c = self.ns_coefficients
        x = wide / norm(wide).clip(min=self.eps)
        for _ in range(self.ns_steps):
            gram = x @ x.T
            x = x * a + (gram * b + gram @ gram * c) @ x
        return x
