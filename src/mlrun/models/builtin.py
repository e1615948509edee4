"""`mlp`, `cnn` and `resnet`. A layer that feeds BatchNorm has no bias: its gradient would be pure rounding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from mlrun import nn
from mlrun.autograd import Tensor
from mlrun.data.dataset import Dataset
from mlrun.errors import InputError
from mlrun.settings import Fraction, Range, SettingError

Width = Annotated[int, Range(at_least=1, at_most=2**16)]


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """The `model` section."""

    name: ClassVar[str]

    def build(self, input_shape: Sequence[int], num_outputs: int) -> nn.Module:
        raise NotImplementedError

    def build_for(self, data: Dataset, num_outputs: int, built_in_loss: bool) -> nn.Module:
        """For a model that needs more of the data than its shape. To predict, `data` has only a row of zeros."""
        return self.build(data.input_shape, num_outputs)


def _head(features: int, hidden: Sequence[int], outputs: int, dropout: float, batch_norm: bool) -> list[nn.Module]:
    # torch's initialisation: He in every layer makes small regressions much worse.
    layers: list[nn.Module] = []
    for width in hidden:
        layers.append(nn.Linear(features, width, bias=not batch_norm, init="torch"))
        layers += [nn.BatchNorm1d(width)] if batch_norm else []
        layers.append(nn.Sequential(nn.ReLU(), nn.Dropout(dropout)))  # one entry, so dropout renames no parameter
        features = width
    return [*layers, nn.Linear(features, outputs, init="torch")]


class _Network(nn.Module):
    """Reshapes each example, extracts features from it, and maps those to the outputs."""

    def __init__(self, shape: Sequence[int], features: Sequence[nn.Module], head: Sequence[nn.Module]) -> None:
        self.shape, self.features, self.head = tuple(shape), nn.Sequential(*features), nn.Sequential(*head)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.features(x.reshape(len(x), *self.shape)).flatten(1))


@dataclass(frozen=True, kw_only=True)
class MLP(ModelSettings):
    name = "mlp"
    hidden: tuple[Width, ...] = (128,)
    """The width of each hidden layer."""
    dropout: Fraction = 0.0
    """The share of each hidden layer's outputs that is dropped in training."""
    batch_norm: bool = False
    """Adds BatchNorm to each hidden layer."""

    def __post_init__(self) -> None:
        if not self.hidden and (self.dropout or self.batch_norm):
            raise SettingError("hidden", "is empty, so dropout and batch_norm have nothing to act on. Turn them off.")

    def build(self, input_shape: Sequence[int], num_outputs: int) -> nn.Module:
        features = math.prod(input_shape)
        return _Network([features], [], _head(features, self.hidden, num_outputs, self.dropout, self.batch_norm))


def _image_shape(model: str, shape: Sequence[int]) -> tuple[int, int, int]:
    if len(shape) not in (2, 3):
        raise InputError(f"model={model} needs images, but each input has shape {tuple(shape)}. Use model=mlp.")
    if len(shape) == 3 and shape[2] in (1, 3) and shape[0] > 4:
        raise InputError(
            f"model={model} needs channels first, but each input has shape {tuple(shape)}. "
            "Save the images as x.transpose(0, 3, 1, 2)."
        )
    return shape[0] if len(shape) == 3 else 1, shape[-2], shape[-1]


@dataclass(frozen=True, kw_only=True)
class CNN(ModelSettings):
    """For each entry of `channels`: a 3x3 convolution, ReLU and 2x2 max-pooling."""

    name = "cnn"
    channels: tuple[Width, ...] = (16, 32)
    """The output channels of each convolution."""
    hidden: tuple[Width, ...] = ()
    """The widths of the hidden layers that follow the convolutions."""
    dropout: Fraction = 0.0
    """On the features, and after each hidden layer."""
    batch_norm: bool = False
    """Adds BatchNorm after each convolution."""

    def build(self, input_shape: Sequence[int], num_outputs: int) -> nn.Module:
        depth, height, width = shape = _image_shape(self.name, input_shape)
        shrink = 2 ** len(self.channels)
        if not self.channels or min(height, width) < shrink:
            most = min(height, width).bit_length() - 1
            raise SettingError(
                "model.channels", f"needs from 1 to {most} entries: each halves the {height}x{width} image."
            )
        layers: list[nn.Module] = []
        for channels in self.channels:
            layers.append(nn.Conv2d(depth, channels, 3, padding=1, bias=not self.batch_norm, init="torch"))
            layers += [nn.BatchNorm2d(channels)] if self.batch_norm else []
            layers += [nn.MaxPool2d(2), nn.ReLU()]  # they commute, and this way ReLU has a quarter of the work
            depth = channels
        features = depth * (height // shrink) * (width // shrink)
        head = _head(features, self.hidden, num_outputs, self.dropout, batch_norm=False)
        return _Network(shape, [*layers, nn.Dropout(self.dropout)], head)


def _normalised_conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        self.first, self.second = _normalised_conv(inputs, outputs, 3, stride), _normalised_conv(outputs, outputs, 3)
        self.shortcut = nn.Identity() if stride == 1 else _normalised_conv(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu()) + self.shortcut(x)).relu()


class _GlobalAverage(nn.Module):
    def forward(self, x: Any) -> Tensor:
        return x.mean((2, 3))


@dataclass(frozen=True, kw_only=True)
class ResNet(ModelSettings):
    """A stage of `blocks` residual blocks for each entry of `channels`. Every stage but the first halves the image."""

    name = "resnet"
    channels: tuple[Width, ...] = (16, 32, 64)
    """The width of each stage. Global average pooling follows the last."""
    blocks: Annotated[int, Range(at_least=1, at_most=100)] = 1
    """Residual blocks in each stage."""

    def __post_init__(self) -> None:
        if not self.channels:
            raise SettingError("channels", "needs at least one entry, such as [16].")

    def build(self, input_shape: Sequence[int], num_outputs: int) -> nn.Module:
        shape, depth = _image_shape(self.name, input_shape), self.channels[0]
        layers = [_normalised_conv(shape[0], depth, 3), nn.ReLU()]
        for stage, channels in enumerate(self.channels):
            for block in range(self.blocks):
                layers.append(_Residual(depth, channels, stride=2 if stage and not block else 1))
                depth = channels
        return _Network(shape, [*layers, _GlobalAverage()], [nn.Linear(depth, num_outputs, init="torch")])
