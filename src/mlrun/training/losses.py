"""The `loss` section: which loss suits the data, and that loss with a value for each example."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import numpy as np

from mlrun import nn
from mlrun.autograd import Tensor, where
from mlrun.data.dataset import Dataset, TargetKind
from mlrun.nn.losses import IGNORE_INDEX, cross_entropy_and_counts
from mlrun.settings import Fraction, NonNegative, Positive, Range, SettingError
from mlrun.training.mixed import mixed_loss
from mlrun.training.scores import main_output
from mlrun.training.terms import Weighted

PerExample = Callable[[Any, Any], Any]
MAX_QUANTILES = 99


@dataclass(frozen=True, kw_only=True)
class LossSettings:
    name: ClassVar[str]
    task: ClassVar[TargetKind | None] = None
    hints: ClassVar = {"quantiles": "Add loss=quantile."}

    def resolved(self, data: Dataset) -> "LossSettings":
        if self.task and self.task != data.task:
            raise SettingError("loss", f"is {self.name}, a loss for {self.task}, but the data is not. Use loss=auto.")
        return self

    def num_outputs(self, data: Dataset) -> int:
        return data.num_outputs

    def per_example(self, data: Dataset) -> PerExample | None:
        """None where the model computes its own."""
        return None


@dataclass(frozen=True, kw_only=True)
class FromModel(LossSettings):
    name = "model"
    ignore_index: int | None = IGNORE_INDEX
    """Targets equal to this, such as padding, count in no loss or metric."""


@dataclass(frozen=True, kw_only=True)
class _ForClasses(LossSettings):
    class_weights: tuple[NonNegative, ...] | Literal["balanced"] | None = None
    """A weight for each class, or `balanced` for weights inverse to the classes' training frequencies."""
    label_smoothing: Fraction = 0.0
    """The share of each target that is spread evenly over all classes."""

    def weights(self, data: Dataset) -> np.ndarray | None:
        if self.class_weights is None:
            return None
        classes = len(data.classes) or 2
        if self.class_weights == "balanced":
            targets = data.splits["train"].targets().ravel().round().astype(np.int64)
            counts = np.bincount(targets[targets != data.ignore_index], minlength=classes)
            return counts.sum() / (classes * np.maximum(counts, 1))
        if len(self.class_weights) != classes:
            raise SettingError("loss.class_weights", f"needs {classes} values, one for each class in sorted order.")
        if not any(self.class_weights):
            raise SettingError("loss.class_weights", "are all 0. Give some class a weight.")
        return np.array(self.class_weights)


@dataclass(frozen=True, kw_only=True)
class Auto(_ForClasses):
    name = "auto"
    ignore_index: int | None = IGNORE_INDEX
    """Targets equal to this, such as padding, count in no loss or metric."""

    def resolved(self, data: Dataset) -> LossSettings:
        if data.task is None:
            raise SettingError("loss", "cannot follow from these targets. Give a loss._target_, or set loss=model.")
        if data.classes:
            return CrossEntropy(**vars(self))
        if self.ignore_index not in (IGNORE_INDEX, None):
            raise SettingError("loss.ignore_index", "is for cross_entropy, which does not suit this data. Remove it.")
        if data.task == "classification":
            return BinaryCrossEntropy(class_weights=self.class_weights, label_smoothing=self.label_smoothing)
        if self.label_smoothing or self.class_weights is not None:
            key = "loss.label_smoothing" if self.label_smoothing else "loss.class_weights"
            if data.task == "mixed":
                raise SettingError(key, "is not for targets of mixed kinds. Remove it, or weigh rows by data.weight.")
            raise SettingError(key, "is for classes, but the targets are quantities. Remove it.")
        return self if data.task == "mixed" else SquaredError()

    def per_example(self, data: Dataset) -> PerExample:
        """It stays `auto` only for mixed targets, each of which gets the loss that suits it."""
        return mixed_loss(data)


@dataclass(frozen=True, kw_only=True)
class CrossEntropy(_ForClasses):
    name = "cross_entropy"
    task = "classification"
    ignore_index: int | None = IGNORE_INDEX
    """Targets equal to this, such as padding, count in no loss or metric."""

    def per_example(self, data: Dataset) -> PerExample:
        if not data.classes:
            raise SettingError("loss", "is cross_entropy, but a row may have several labels. Use loss=bce.")
        weights = self.weights(data)

        def loss(output: Any, y: Tensor) -> Tensor | Weighted:
            logits = main_output(output)
            if logits.shape[-1] < len(data.classes):
                raise ValueError(f"the model gives {logits.shape[-1]} outputs for {len(data.classes)} classes")
            losses, counts = cross_entropy_and_counts(logits, y, weights, self.label_smoothing, data.ignore_index)
            return losses if counts is None else Weighted(losses, counts)

        return loss


@dataclass(frozen=True, kw_only=True)
class BinaryCrossEntropy(_ForClasses):
    name = "bce"
    task = "classification"

    def num_outputs(self, data: Dataset) -> int:
        return 1 if data.classes else data.num_outputs

    def per_example(self, data: Dataset) -> PerExample:
        if len(data.classes) > 2:
            raise SettingError("loss", f"is bce, but there are {len(data.classes)} classes. Use loss=cross_entropy.")
        weights, smoothing = self.weights(data), self.label_smoothing

        def loss(output: Any, y: Tensor) -> Tensor | Weighted:
            y = y.to(main_output(output).dtype)
            soft = y * (1 - smoothing) + smoothing / 2 if smoothing else y
            each = nn.binary_cross_entropy_with_logits(main_output(output), soft, reduction="none")
            if weights is None:
                return each
            counts = y * float(weights[1] - weights[0]) + float(weights[0])
            return Weighted(each * counts, counts)

        return loss


@dataclass(frozen=True, kw_only=True)
class SquaredError(LossSettings):
    name = "mse"
    task = "regression"

    def per_example(self, data: Dataset) -> PerExample:
        return lambda output, y: nn.mse_loss(main_output(output), y, reduction="none")


@dataclass(frozen=True, kw_only=True)
class AbsoluteError(LossSettings):
    name = "mae"
    task = "regression"

    def per_example(self, data: Dataset) -> PerExample:
        return lambda output, y: nn.l1_loss(main_output(output), y, reduction="none")


@dataclass(frozen=True, kw_only=True)
class Huber(LossSettings):
    name = "huber"
    task = "regression"
    delta: Positive = 1.0
    """The error at which the loss turns from squared to absolute."""

    def per_example(self, data: Dataset) -> PerExample:
        return lambda output, y: nn.huber_loss(main_output(output), y, self.delta, reduction="none")


@dataclass(frozen=True, kw_only=True)
class Quantile(LossSettings):
    """The pinball loss. The model has an output for each level and target, with the levels on the outer axis."""

    name = "quantile"
    task = "regression"
    quantiles: tuple[Annotated[float, Range(above=0, below=1)], ...] = (0.1, 0.5, 0.9)
    """The levels to predict, beside the median. See docs/predictions.md."""

    def __post_init__(self) -> None:
        if not 0 < len(set(self.quantiles)) == len(self.quantiles) <= MAX_QUANTILES:
            raise SettingError("quantiles", f"needs from 1 to {MAX_QUANTILES} different levels, such as [0.1,0.9].")

    def num_outputs(self, data: Dataset) -> int:
        return len(levels_of(self)) * data.num_outputs

    def per_example(self, data: Dataset) -> PerExample:
        levels = np.array(levels_of(self))

        def loss(output: Any, y: Tensor) -> Tensor:
            predicted = main_output(output)
            if predicted.size != len(levels) * y.size:
                raise ValueError(
                    f"the model gives {predicted.size // len(y)} outputs, and the levels {levels.tolist()} need "
                    f"{len(levels) * y.size // len(y)}. Size its last layer by ${{data:num_outputs}}."
                )
            miss = y.to(predicted.dtype).reshape(len(y), 1, -1) - predicted.reshape(len(y), len(levels), -1)
            level = Tensor(levels[:, None], dtype=predicted.dtype)
            return (miss * where(miss > 0, level, level - 1)).mean(1).reshape(y.shape)

        return loss


def levels_of(loss: object) -> tuple[float, ...]:
    """The quantiles that a model learns under this loss, rising. The median is among them, as its prediction."""
    return tuple(sorted({*loss.quantiles, 0.5})) if isinstance(loss, Quantile) else ()
