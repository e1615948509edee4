"""Everything that an engine computes in a run, and the names by which arrays reach it.

State      model/<path>; optimizer/<slot>/<path>, of any shape, where the slot `ema` holds weights to score instead
batch      x or x/<key>; y or y/<key>; weight (one per row: 1 / rows in the whole batch, or 0 for filler);
           any sample weights w; noise/<module path>/<call>
train      State + batch -> objective (the weighted sum to differentiate), term/<name> (each row's sum),
           prediction or prediction/<key>, and model/<path> for each buffer written. Unless each row counts once,
           also count (the items in each row's sum) and divisor (their weighted sum)
eval       State + batch -> term/<name>, count, prediction...
predict    State + x     -> prediction...
update     State, grad/model/<path> (summed over microbatches, and divided by the sum of any divisors unless that is 0),
           written/model/<path> (see `carried`), objective (their sum), hyper/<name>, active
           -> the State entries that change, finite, grad_norm/<path>
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Dict, Mapping

import numpy as np

from mlrun.graph.graph import Graph

Arrays = Dict[str, np.ndarray]
# Parameters, buffers and optimizer slots by name; always whole, never sharded.
State = Dict[str, np.ndarray]


@dataclass(frozen=True)
class UpdateProgram:
    """The update alone, which is all that is traced of a model that runs as Python."""

    dtype: str
    trainable: tuple[str, ...]  # State names of the parameters that get a gradient
    update: Graph
    # State names of the written buffers that pass from each microbatch to the next, as under gradient accumulation
    # in torch. The update gets their last value. The others are BatchNorm's statistics, of which it gets the mean.
    carried: tuple[str, ...] = ()

    def graphs(self, mode: str) -> Mapping[int, Graph]:
        return {}


@dataclass(frozen=True)
class Program(UpdateProgram):
    # Graphs by the rows of a microbatch: one for each size that occurs, unless short ones are filled.
    train: Mapping[int, Graph] = field(default_factory=dict)
    eval: Mapping[int, Graph] = field(default_factory=dict)
    predict: Mapping[int, Graph] = field(default_factory=dict)
    # State names of the parameters that the loss does not depend on.
    unused: tuple[str, ...] = field(default=(), compare=False)

    def graphs(self, mode: str) -> Mapping[int, Graph]:
        """`mode` is train, eval or predict."""
        return getattr(self, mode)
