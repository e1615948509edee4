"""What `mlrun gradcheck` checks when it is given no config: every primitive, layer and loss."""

from collections.abc import Callable
from functools import partial
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np

from mlrun import nn
from mlrun.autograd import concat, maximum, where
from mlrun.data.dataset import flatten

Shape = tuple[int, ...]


class Case(NamedTuple):
    make: Callable[[], Callable[..., Any]]  # gives a function of Tensors, or a layer
    shapes: tuple[Shape, ...]
    values: str = "normal"  # or "positive", or "tied": a few whole numbers, so that many lie on kinks


def _call(function: Callable[..., Any], *shapes: Shape, values: str = "normal") -> Case:
    return Case(lambda: function, shapes, values)


def _layer(kind: Any, shape: Shape, *arguments: Any, values: str = "normal", **options: Any) -> Case:
    return Case(partial(kind, *arguments, **options), (shape,), values)


def _unary(function: Callable[..., Any], values: str = "normal", kinked: bool = False) -> list[Case]:
    smooth = [_call(function, shape, values=values) for shape in ((), (4, 4), (2, 3, 2))]
    return [*smooth, _call(function, (4, 4), values="tied")] if kinked else smooth


def _binary(function: Callable[..., Any], values: str = "normal") -> list[Case]:
    pairs = [((3, 3), (3, 3)), ((2, 3), (3,)), ((2, 1, 3), (4, 1)), ((), (2, 2))]
    return [_call(function, *pair, values=values) for pair in pairs]


def _reductions(name: str, values: str = "normal") -> list[Case]:
    choices = [((4, 4), None, False), ((4, 4), 1, False), ((2, 3, 4), (0, 2), True), ((2, 3, 4), -2, False)]
    return [_call(methodcaller(name, axis, keep), shape, values=values) for shape, axis, keep in choices]


def _deciding(condition: Callable[..., Any]) -> list[Case]:
    """An op without a derivative must pass none on, and must choose the same branch on every engine."""
    return [_call(lambda x, y: where(condition(x, y), x * y, x - y), (4, 4), (4,))]


def _pools(kind: Any) -> list[Case]:
    windows = [((2,), (2, 2, 4, 4)), ((3, 2, 1), (1, 2, 6, 5)), (((2, 3), 1), (1, 1, 5, 5))]
    return [_layer(kind, shape, *window) for window, shape in windows]


_LABELS, _FLAGS = np.array([2, 0, 1, 2]), np.array([1.0, 0, 0.25, 1])
_CONVOLUTIONS = [
    _layer(nn.Conv2d, (2, 2, 5, 5), 2, 3, 3, padding=1),
    _layer(nn.Conv2d, (1, 4, 6, 5), 4, 2, (3, 2), stride=2, padding=(1, 0), bias=False),
    _layer(nn.Conv2d, (1, 4, 6, 6), 4, 6, 2, dilation=2, groups=2),
    _layer(nn.Conv2d, (2, 3, 4, 4), 3, 3, 3, padding=3, groups=3),
]

PRIMITIVE_CASES: dict[str, list[Case]] = {
    **{name: _unary(methodcaller(name)) for name in ("exp", "sin", "cos", "tanh", "sigmoid", "softplus", "gelu")},
    **{name: _unary(methodcaller(name), "positive") for name in ("log", "sqrt")},
    **{name: _unary(methodcaller(name), kinked=True) for name in ("abs", "relu")},
    "neg": _unary(lambda x: -x),
    "pow": [*_unary(lambda x: x**3), *_unary(lambda x: x**-0.7, "positive")],
    # Only the widest float can be differenced, so the cast between floats is called directly.
    "cast": [_call(lambda x: x._op("cast", dtype=x.dtype.name) * (x > 0).to(x.dtype), (4, 4))],
    "detach": [_call(lambda x: x * x.detach(), (4, 4))],
    "add": _binary(lambda x, y: x + y),
    "sub": _binary(lambda x, y: x - y),
    "mul": _binary(lambda x, y: x * y),
    "div": _binary(lambda x, y: x / y, "positive"),
    "maximum": [*_binary(maximum), _call(maximum, (4, 4), (4,), values="tied")],
    "where": _binary(lambda x, y: where(x + y > 0, x, y)),
    "equal": _deciding(lambda x, y: (x > 0) == (y > 0)),
    "less": _deciding(lambda x, y: x < y),
    "less_equal": _deciding(lambda x, y: x <= y),
    "isfinite": _deciding(lambda x, y: x.isfinite()),
    "not": _deciding(lambda x, y: ~(x < y)),
    "and": _deciding(lambda x, y: (x < y) & (y < 0)),
    "or": _deciding(lambda x, y: (x < y) | (y < 0)),
    "argmax": _deciding(lambda x, y: x.argmax(0) > 1),
    "channel_moments": _deciding(lambda x, y: x.detach()._op("channel_moments").sum(0) > y),
    "sum": _reductions("sum"),
    "max": [*_reductions("max"), *_reductions("max", "tied")],
    "variance": _reductions("var"),
    "log_softmax": [_call(methodcaller("log_softmax", axis), (2, 4, 4)) for axis in (-1, 0, 1)],
    "reshape": [_call(lambda x: x.reshape(2, -1), (4, 4)), _call(lambda x: x.reshape(1, 1), ())],
    "transpose": [_call(lambda x: x.T, (4, 4)), _call(lambda x: x.permute(1, 2, 0), (2, 3, 4))],
    "broadcast": [_call(lambda x: x.broadcast_to(2, 3, 3), shape) for shape in ((3, 3), (3, 1), ())],
    "slice": [_call(lambda x: x[1:, ::2], (4, 4)), _call(lambda x: x[..., -1], (2, 3, 4))],
    "concat": [_call(lambda x, y: concat([x, y, x], 1), (3, 3), (3, 1)), _call(lambda *xs: concat(xs), (2,), (3,))],
    "take": [_call(lambda x: x[_LABELS], (4, 4)), _call(lambda x: x[:, ::-1], (2, 3, 2))],
    "gather": [
        _call(lambda x: x.gather(1, _LABELS[:, None]), (4, 4)),
        _call(lambda x: x.gather(0, _LABELS.reshape(2, 2)), (3, 2)),
    ],
    "matmul": [
        _call(lambda x, y: x @ y, *pair)
        for pair in (((3, 3), (3, 3)), ((2, 3, 4), (4, 2)), ((2, 1, 2, 3), (3, 3, 2)), ((3,), (3, 2)))
    ],
    "linear": [_layer(nn.Linear, (4, 4), 4, 4), _layer(nn.Linear, (2, 3, 4), 4, 2, bias=False)],
    "conv2d": _CONVOLUTIONS,
    "max_pool2d": [*_pools(nn.MaxPool2d), _layer(nn.MaxPool2d, (1, 2, 4, 4), 2, 1, values="tied")],
    "avg_pool2d": _pools(nn.AvgPool2d),
    "batch_norm": [_layer(nn.BatchNorm1d, (5, 5), 5), _layer(nn.BatchNorm2d, (2, 3, 2, 2), 3)],
    "layer_norm": [_layer(nn.LayerNorm, (5, 5), 5), _layer(nn.LayerNorm, (2, 3, 2), (3, 2))],
}

_ACTIVATIONS = ("Identity", "ReLU", "LeakyReLU", "ELU", "SiLU", "Sigmoid", "Tanh", "Softplus", "Softmax", "LogSoftmax")


def _loss(kind: Any, shape: Shape, target: np.ndarray, **options: Any) -> list[Case]:
    losses = [kind(reduction=each, **options) for each in ("mean", "none")]
    return [_call(lambda output, loss=loss: loss(output, target), shape) for loss in losses]


class _Lookup(nn.Embedding):
    def forward(self, indices: Any = _LABELS) -> Any:
        return super().forward(indices)


class _Called(nn.Module):
    """A layer with keyword inputs. All that it returns is joined into one Tensor."""

    def __init__(self, make: Callable[[], nn.Module], **given: Any) -> None:
        self.layer, self._given = make(), given

    def forward(self, *inputs: Any) -> Any:
        return concat([each.flatten() for each in flatten("output", self.layer(*inputs, **self._given)).values()])


def _called(make: Callable[[], nn.Module], *shapes: Shape, **given: Any) -> Case:
    return Case(partial(_Called, make, **given), shapes)


_REAL = np.array([[True, True, True], [False, True, False]])

LAYER_CASES: dict[str, list[Case]] = {
    **{name: [_layer(getattr(nn, name), (3, 4), values=each) for each in ("normal", "tied")] for name in _ACTIVATIONS},
    "GELU": [_layer(nn.GELU, (3, 4), each) for each in ("none", "tanh")],
    "Linear": PRIMITIVE_CASES["linear"],
    "Conv1d": [
        _layer(nn.Conv1d, (2, 2, 5), 2, 3, 2, padding="same"),
        _layer(nn.Conv1d, (1, 4, 6), 4, 2, 3, 2, 2, groups=2, padding_mode="reflect"),
    ],
    "Conv2d": _CONVOLUTIONS,
    "ConvTranspose2d": [
        _layer(nn.ConvTranspose2d, (2, 2, 2, 3), 2, 3, 3, 2, 1, 1),
        _layer(nn.ConvTranspose2d, (1, 4, 2, 2), 4, 2, (2, 1), (1, 3), groups=2, bias=False, dilation=2),
    ],
    "MaxPool2d": PRIMITIVE_CASES["max_pool2d"],
    "AvgPool2d": PRIMITIVE_CASES["avg_pool2d"],
    "BatchNorm1d": [_layer(nn.BatchNorm1d, (5, 3), 3), _layer(nn.BatchNorm1d, (2, 3, 4), 3, affine=False)],
    "BatchNorm2d": [_layer(nn.BatchNorm2d, (2, 2, 3, 3), 2)],
    "LayerNorm": PRIMITIVE_CASES["layer_norm"],
    "RMSNorm": [_layer(nn.RMSNorm, (3, 4), 4), _layer(nn.RMSNorm, (2, 3, 2), (3, 2), 0.1, False)],
    "GroupNorm": [_layer(nn.GroupNorm, (2, 4, 3), 2, 4), _layer(nn.GroupNorm, (2, 3), 1, 3, affine=False)],
    "LSTM": [
        _called(partial(nn.LSTM, 2, 2, batch_first=True, bidirectional=True), (2, 3, 2), mask=_REAL),
        _called(partial(nn.LSTM, 2, 2, 2, dropout=0.2, proj_size=1), (2, 2, 2)),
    ],
    "GRU": [
        _called(partial(nn.GRU, 2, 2, batch_first=True), (2, 3, 2), lengths=np.array([3, 1])),
        _called(partial(nn.GRU, 2, 2, bias=False), (2, 2, 2), (1, 2, 2)),
    ],
    "Dropout": [_layer(nn.Dropout, (4, 6), 0.3)],
    "Embedding": [Case(partial(_Lookup, 4, 3), ())],
    "Flatten": [_layer(nn.Flatten, (2, 3, 2))],
    "Sequential": [Case(lambda: nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), ((2, 3),))],
    "MultiheadAttention": [
        *(_layer(nn.MultiheadAttention, (2, 3, 4), 4, 2, 0.1, causal=each) for each in (False, True)),
        _called(partial(nn.MultiheadAttention, 4, 2, causal=True, rotary=True), (2, 3, 4), mask=_REAL),
        _called(partial(nn.MultiheadAttention, 4, 2, kdim=3, vdim=2), (2, 2, 4), (2, 3, 3), (2, 3, 2), mask=_REAL),
    ],
    "CrossEntropyLoss": [
        *_loss(nn.CrossEntropyLoss, (4, 3), _LABELS),
        *_loss(nn.CrossEntropyLoss, (4, 3), _LABELS, weight=[1, 2, 0.5], label_smoothing=0.1),
    ],
    "BCEWithLogitsLoss": _loss(nn.BCEWithLogitsLoss, (4, 1), _FLAGS, pos_weight=2.0),
    "MSELoss": _loss(nn.MSELoss, (4,), _FLAGS),
    "L1Loss": _loss(nn.L1Loss, (4,), _FLAGS),
    "HuberLoss": _loss(nn.HuberLoss, (4,), _FLAGS, delta=0.7),
}
