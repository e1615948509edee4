"""Losses, as functions and as modules. With reduction="none" each gives a value per target."""

from contextvars import ContextVar
from typing import Any, Literal

import numpy as np

from mlrun.autograd import Tensor, where
from mlrun.autograd.tensor import as_tensor
from mlrun.nn.module import Module

Reduction = Literal["mean", "sum", "none"]
IGNORE_INDEX = -100
# While it is a list, each mean cross-entropy adds its targets and their total weight to it.
CROSS_ENTROPIES: ContextVar[list[tuple[Tensor, Tensor]] | None] = ContextVar("cross_entropies", default=None)


def cross_entropy(
    logits: Any,
    target: Any,
    weight: Any = None,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
    ignore_index: int | None = IGNORE_INDEX,
) -> Tensor:
    """Classes lie on the last axis of `logits`, and `target` holds their numbers.

    As in torch, the mean divides by the total class weight of the targets that are not `ignore_index`.
    """
    losses, counts = cross_entropy_and_counts(logits, target, weight, label_smoothing, ignore_index)
    if reduction != "mean" or counts is None:
        return _reduce(losses, reduction)
    total = counts.sum()
    if (seen := CROSS_ENTROPIES.get()) is not None:
        seen.append((as_tensor(target), total))
    return losses.sum() / where(total > 0, total, 1)


def cross_entropy_and_counts(
    logits: Any, target: Any, weight: Any, label_smoothing: float, ignore_index: int | None
) -> tuple[Tensor, Tensor | None]:
    """Each target's loss, and its weight in the mean unless that is always 1."""
    logits, target = as_tensor(logits), as_tensor(target)
    if target.shape != logits.shape[:-1] or target.dtype.kind not in "iu":
        raise ValueError(
            f"cross-entropy needs logits (..., classes) and whole-number targets (...), "
            f"but got {logits.shape} and {target.dtype} {target.shape}"
        )
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {label_smoothing}")
    scores, kept = logits.log_softmax(), None
    if ignore_index is not None:
        kept = target != ignore_index
        target = where(kept, target, 0)
    if weight is not None:
        weight = as_tensor(weight, scores.dtype)
        if weight.shape != logits.shape[-1:]:
            raise ValueError(f"there are {weight.size} class weights for {logits.shape[-1]} classes")
        scores = scores * weight
    losses = -scores.gather(-1, target.unsqueeze(-1)).squeeze(-1)
    if label_smoothing:
        losses = losses * (1 - label_smoothing) - scores.mean(-1) * label_smoothing
    counts = None if weight is None else weight[target]
    if kept is None:
        return losses, counts
    return where(kept, losses, 0), kept.to(scores.dtype) if counts is None else where(kept, counts, 0)


def binary_cross_entropy_with_logits(
    logits: Any, target: Any, pos_weight: Any = None, reduction: Reduction = "mean"
) -> Tensor:
    logits, target = _aligned(logits, target)
    positive = target if pos_weight is None else target * pos_weight
    return _reduce(positive * (-logits).softplus() + (1 - target) * logits.softplus(), reduction)


def mse_loss(prediction: Any, target: Any, reduction: Reduction = "mean") -> Tensor:
    prediction, target = _aligned(prediction, target)
    return _reduce((prediction - target).square(), reduction)


def l1_loss(prediction: Any, target: Any, reduction: Reduction = "mean") -> Tensor:
    """The mean absolute error."""
    prediction, target = _aligned(prediction, target)
    return _reduce((prediction - target).abs(), reduction)


def huber_loss(prediction: Any, target: Any, delta: float = 1.0, reduction: Reduction = "mean") -> Tensor:
    if delta <= 0:
        raise ValueError(f"delta must be above 0, not {delta}")
    miss = l1_loss(prediction, target, "none")
    return _reduce(where(miss < delta, miss * miss * 0.5, (miss - delta / 2) * delta), reduction)


def _aligned(prediction: Any, target: Any) -> tuple[Tensor, Tensor]:
    """Broadcasting (n, 1) against (n,) would score every pair of rows, so only a last axis of 1 may differ."""
    prediction = as_tensor(prediction).to_float()
    target = as_tensor(target, prediction.dtype)
    if prediction.shape not in (target.shape, (*target.shape, 1)) and target.shape != (*prediction.shape, 1):
        raise ValueError(f"the model's output has shape {prediction.shape}, but the targets have {target.shape}")
    return prediction.reshape(target.shape), target


def _reduce(losses: Tensor, reduction: Reduction) -> Tensor:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    return losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.mean()


class _Loss(Module):
    def __init__(self, reduction: Reduction = "mean") -> None:
        self.reduction = reduction


class CrossEntropyLoss(_Loss):
    def __init__(
        self,
        weight: Any = None,
        label_smoothing: float = 0.0,
        reduction: Reduction = "mean",
        ignore_index: int = IGNORE_INDEX,
    ) -> None:
        super().__init__(reduction)
        self.weight = None if weight is None else np.asarray(weight)
        self.label_smoothing, self.ignore_index = label_smoothing, ignore_index

    def forward(self, logits: Any, target: Any) -> Tensor:
        return cross_entropy(logits, target, self.weight, self.label_smoothing, self.reduction, self.ignore_index)


class BCEWithLogitsLoss(_Loss):
    def __init__(self, pos_weight: Any = None, reduction: Reduction = "mean") -> None:
        super().__init__(reduction)
        self.pos_weight = None if pos_weight is None else np.asarray(pos_weight)

    def forward(self, logits: Any, target: Any) -> Tensor:
        return binary_cross_entropy_with_logits(logits, target, self.pos_weight, self.reduction)


class MSELoss(_Loss):
    def forward(self, prediction: Any, target: Any) -> Tensor:
        return mse_loss(prediction, target, self.reduction)


class L1Loss(_Loss):
    def forward(self, prediction: Any, target: Any) -> Tensor:
        return l1_loss(prediction, target, self.reduction)


class HuberLoss(_Loss):
    def __init__(self, delta: float = 1.0, reduction: Reduction = "mean") -> None:
        super().__init__(reduction)
        self.delta = delta

    def forward(self, prediction: Any, target: Any) -> Tensor:
        return huber_loss(prediction, target, self.delta, self.reduction)
