"""The noise and the step that a Graph takes as inputs, made on the host so that every engine gets the same."""

from collections.abc import Mapping

import numpy as np

from mlrun.data.keys import uniform_rows
from mlrun.data.source import Microbatch, Unread
from mlrun.graph import Graph

STEP = "step"


def step_of(batch: Microbatch) -> int:
    """How many updates the weights that see it have had."""
    return int(batch.arrays.get(STEP, batch.key.step))


def at_step(batch: Microbatch, step: int) -> Microbatch:
    """Outside training a key's step is 0, so that every validation sees the same draws."""
    return batch._replace(arrays=batch.arrays | {STEP: np.array(step)})


def with_noise(batch: Microbatch, graphs: Mapping[int, Graph]) -> Microbatch:
    graph = graphs.get(batch.rows)
    # A model that was not traced draws its noise as it runs.
    if graph is None or isinstance(batch, Unread):
        return batch
    if STEP in graph.inputs:
        batch = at_step(batch, step_of(batch))
    if not graph.noise:
        return batch
    noise = {
        name: uniform_rows(batch.key, name, node.shape, batch.rows).astype(node.dtype, copy=False)
        for name, node in graph.noise.items()
    }
    return batch._replace(arrays=batch.arrays | noise)
