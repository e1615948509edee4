"""What the host and the worker agree on. Both import this.

A popxl Session has one program, always runs all of it, and cannot branch. So each Task is a program of its own: a loop
of equal rounds, in each of which a replica runs one Graph for each of the task's sizes. Where it has no microbatch of
that size it runs on zeros, and the results are dropped. Streams hold one value for each round and replica:

<rows>/in/<name>, <rows>/out/<name>   the batch and the outputs of the Graph for that size

In training, a round ends with the update, and there are also:

<rows>/real    1 where the replica has a microbatch of that size
<rows>/first   1 where that is the step's first
fresh          1 in a step's first round
apply          1 in its last, where the update takes effect
count          how many microbatches the step has
scale          the loss scale
hyper/<name>, report/<name>   the update's other inputs and outputs
"""

from __future__ import annotations

import math
from typing import NamedTuple, Sequence

from mlrun.graph import Graph, Node, Program


class Layout(NamedTuple):
    replicas: int
    group_size: int
    group_stride: int
    shard: bool
    remote: bool

    def shards(self, shape: Sequence[int], dtype: str) -> bool:
        return self.shard and dtype.startswith("float") and math.prod(shape) > 1

    def offloads(self, shape: Sequence[int]) -> bool:
        return self.remote and len(shape) > 0


class Task(NamedTuple):
    mode: str  # train, eval, predict, or gradients: the train Graph and its gradients, with no update
    sizes: tuple[int, ...]  # the rows of its Graphs, largest first
    rounds: int  # in one host call
    accumulates: bool = False  # whether a step may take several rounds, whose sums are then kept in variables

    def graphs(self, program: Program) -> dict[int, Graph]:
        graphs = program.graphs("train" if self.mode == "gradients" else self.mode)
        return {rows: graphs[rows] for rows in self.sizes}

    def layout(self, of_run: Layout) -> Layout:
        """Only training shards State: the other programs use no collective."""
        replicas = 1 if self.mode == "gradients" else of_run.replicas
        return of_run if self.mode == "train" else Layout(replicas, replicas, 1, False, of_run.remote)


def is_state(name: str) -> bool:
    return name.startswith(("model/", "optimizer/"))


def input_nodes(graph: Graph) -> dict[str, Node]:
    return {name: graph.nodes[index] for name, index in graph.inputs.items()}


def output_nodes(graph: Graph) -> dict[str, Node]:
    return {name: graph.nodes[index] for name, index in graph.outputs}


def parameter_of(name: str) -> str:
    """The path that a weight's State name shares with those of its optimizer slots."""
    return name.split("/", 1 if name.startswith("model/") else 2)[-1]


def carrier(dtype: str) -> str:
    """The type in which values are streamed and stored. The IPU has no 64-bit types."""
    return "float32" if dtype.startswith("float") else "int32"
