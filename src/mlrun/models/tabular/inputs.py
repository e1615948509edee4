"""From a row of `x` to the features that an ensemble's members share. It is all in the Graph, and so in ONNX too."""

import math
from typing import NamedTuple

import numpy as np

from mlrun import nn
from mlrun.autograd import Tensor, concat
from mlrun.autograd.context import FLOAT
from mlrun.data.dataset import Dataset
from mlrun.data.keys import Key
from mlrun.nn.random import randn

# The weights of stored runs depend on these widths and scales.
_ONE_HOT = 32  # categories; a column with more is embedded
_NUMBER_WIDTH, _ALL_NUMBERS_WIDTH = 4, 256  # a wide table gets fewer for each column, to bound its cost
_GATE_RATE = 4  # each feature has a scale that learns this many times faster than the weights, to select among them
_USUAL_WIDTH = 40  # features
_TEXT_SCALE, _TEXT_NOISE = 0.015, 3.0

_FITTED_ROWS, _VALUES_AT_ONCE = 10_000, 2**22


class Layout(NamedTuple):
    """Places in `x`, by how they are embedded."""

    numbers: list[int]
    plain: list[int]  # flags, cycles and the categories of small columns
    categories: list[slice]
    texts: list[slice]


def layout_of(data: Dataset) -> Layout:
    """Data that is not a table has numbers only."""
    if data.preprocessing.get("kind") != "table":
        return Layout(list(range(math.prod(data.input_shape))), [], [], [])
    from mlrun.data.table.preprocessor import Preprocessor  # pyarrow is slow to import

    layout, kinds = Layout([], [], [], []), {each["name"]: each["kind"] for each in data.preprocessing["columns"]}
    for name, span in Preprocessor(data.preprocessing).spans.items():
        places = range(span.start, span.stop)
        if kinds[name] == "text":
            layout.texts.append(span)
        elif kinds[name] == "category" and len(places) > _ONE_HOT:
            layout.categories.append(span)
        elif kinds[name] in ("category", "boolean"):
            layout.plain.extend(places)
        else:
            layout.numbers.append(places[0])
            layout.plain.extend(places[1:])
    return layout


def _training_values(data: Dataset, places: list[int]) -> np.ndarray:
    """These places of `x` over a spread of training rows, which are read in parts since a whole row may be wide."""
    train = data.splits["train"]
    rows = np.linspace(0, len(train) - 1, min(len(train), _FITTED_ROWS), dtype=int)
    step = max(1, _VALUES_AT_ONCE // math.prod(data.input_shape))
    parts = (train.take(rows[start : start + step], Key(0, "val", 0, 0))["x"] for start in range(0, len(rows), step))
    return np.concatenate([x.reshape(len(x), -1)[:, places] for x in parts]).astype(np.float64)


def _squashed(x: Tensor) -> Tensor:
    """Nearly x up to 1, and never beyond 3."""
    return x / (x * x * (1 / 9) + 1).sqrt()


class ScaledNumbers(nn.Module):
    """Each number, centred on its median and divided by its interquartile range."""

    median: Tensor
    scale: Tensor

    def __init__(self, values: np.ndarray) -> None:
        self.register_buffer("median", np.quantile(values, 0.5, 0).astype(FLOAT.get()))
        self.register_buffer("scale", (1 / _spread(values)).astype(FLOAT.get()))
        self.width = values.shape[1]

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.median) * self.scale


def _spread(values: np.ndarray) -> np.ndarray:
    lowest, low, high, highest = np.quantile(values, [0, 0.25, 0.75, 1], 0)
    return np.select([high > low, highest > lowest], [high - low, (highest - lowest) / 2], 1)


class Numbers(ScaledNumbers):
    """Each scaled number, squashed, beside learned functions of it that are linear between its training quantiles.

    Those can bend wherever the rows are, as a tree's splits do, however skewed the column is. Like a tree, they are
    flat beyond the training rows.
    """

    edges: Tensor
    slopes: Tensor
    means: Tensor

    def __init__(self, values: np.ndarray, bins: int) -> None:
        super().__init__(values)
        columns, spread = values.shape[1], _spread(values)
        edges = np.quantile(values, np.linspace(0, 1, bins + 1), 0, method="nearest").T
        # A bin between equal quantiles is unused. One that is only just wider must not magnify rounding.
        slopes = (np.diff(edges) > 0) / np.maximum(np.diff(edges), 1e-4 * spread[:, None])
        means = [np.clip(1 - (values - edges[:, at]) * slopes[:, at], 0, 1).mean(0) for at in range(bins)]
        for name, array in {"edges": edges[:, :-1], "slopes": slopes, "means": np.stack(means, 1)}.items():
            self.register_buffer(name, np.ascontiguousarray(array[..., None], FLOAT.get()))
        width = min(max(_ALL_NUMBERS_WIDTH // columns, 1), _NUMBER_WIDTH)
        self.weight = nn.Parameter(nn.init.normal((columns, width, bins), 0.5 / math.sqrt(bins)))
        self.width = columns * (1 + width)

    def forward(self, x: Tensor) -> Tensor:
        # How much of each bin lies above the value, as (columns, bins, rows).
        above = (1 - ((x.T.unsqueeze(1) - self.edges) * self.slopes).relu()).relu()
        learned = (self.weight @ (above - self.means)).flatten(0, 1).T
        return concat([_squashed(super().forward(x)), learned], 1)


class Block(nn.Module):
    """Embeds a run of places, such as one-hot categories."""

    width = 8

    def __init__(self, span: slice) -> None:
        self.span = span
        self.weight = nn.Parameter(nn.init.normal((span.stop - span.start, self.width), 0.1))

    def forward(self, x: Tensor) -> Tensor:
        return x[:, self.span] @ self.weight


class Text(Block):
    """Embeds a text's terms, with a small scale and with noise in training.

    Without those, rare terms would learn the training rows by heart in an epoch.
    """

    def forward(self, x: Tensor) -> Tensor:
        embedded = super().forward(x)
        return (embedded + randn(embedded.shape) * _TEXT_NOISE if self.training else embedded) * _TEXT_SCALE


class Inputs(nn.Module):
    def __init__(self, data: Dataset, bins: int | None) -> None:
        layout = layout_of(data)
        self._numbers, self._plain = np.array(layout.numbers), np.array(layout.plain)
        self.numbers: ScaledNumbers | None = None
        if layout.numbers:
            values = _training_values(data, layout.numbers)
            self.numbers = Numbers(values, bins) if bins else ScaledNumbers(values)
        self.categories = [Block(span) for span in layout.categories]
        self.texts = [Text(span) for span in layout.texts]
        blocks = len(self.categories) + len(self.texts)
        self.width = (self.numbers.width if self.numbers else 0) + len(layout.plain) + blocks * Block.width
        self.gate = nn.Parameter(np.full(self.width, 1 / _GATE_RATE, FLOAT.get()))
        # Adam moves each weight alike, so without this a step would move a wide table's first layer further.
        self._gain = _GATE_RATE * min(1, math.sqrt(_USUAL_WIDTH / self.width))

    def forward(self, x: Tensor) -> Tensor:
        x = x.to_float().flatten(1) if x.ndim > 1 else x.to_float().unsqueeze(1)
        features = [self.numbers(x[:, self._numbers])] if self.numbers else []
        if len(self._plain):
            features.append(x[:, self._plain])
        features += [block(x) for block in (*self.categories, *self.texts)]
        return concat(features, 1) * (self.gate * self._gain)
