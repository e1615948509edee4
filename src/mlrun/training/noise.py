"""The noise that a Graph takes as inputs, drawn on the host so that every engine gets the same."""

from collections.abc import Mapping

from mlrun.data.keys import uniform_rows
from mlrun.data.source import Microbatch, Unread
from mlrun.graph import Graph


def with_noise(batch: Microbatch, graphs: Mapping[int, Graph]) -> Microbatch:
    graph = graphs.get(batch.rows)
    # A model that was not traced draws its noise as it runs.
    if graph is None or not graph.noise or isinstance(batch, Unread):
        return batch
    noise = {
        name: uniform_rows(batch.key, name, node.shape, batch.rows).astype(node.dtype, copy=False)
        for name, node in graph.noise.items()
    }
    return batch._replace(arrays=batch.arrays | noise)
