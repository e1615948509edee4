"""The noise that a Graph takes as inputs, drawn on the host so that every engine gets the same."""

from collections.abc import Mapping

from mlrun.data.keys import uniform_rows
from mlrun.data.source import Microbatch, Unread
from mlrun.graph import Graph


def with_noise(batch: Microbatch, graphs: Mapping[int, Graph]) -> Microbatch:
    graph = graphs.get(batch.rows)
    if graph is None or isinstance(batch, Unread):  # a model that was not traced draws its noise as it runs
        return batch
    nodes = {name: graph.nodes[index] for name, index in graph.inputs.items() if name.startswith("noise/")}
    noise = {
        name: uniform_rows(batch.key, name, node.shape, batch.rows).astype(node.dtype, copy=False)
        for name, node in nodes.items()
    }
    return batch._replace(arrays=batch.arrays | noise) if noise else batch
