"""What the host and the worker agree on. Both import this.

A popxl Session has one program and always runs all of it, so that program is a loop of equal rounds. In a round each
replica runs one task (a Graph on a microbatch) or none, the gradients join a running sum, and the update runs.
These streams, one value per round and replica, steer it:

task    the task's number, or 0 for none
fresh   1 where the running sums start again
leader  1 on the replica that has a step's first microbatch
count   how many microbatches the step has
apply   1 where the update takes effect
"""

from __future__ import annotations

from typing import NamedTuple

from mlrun.graph import Graph, Node, Program

CONTROLS = ("task", "fresh", "leader", "count", "apply")


class Layout(NamedTuple):
    replicas: int
    group_size: int
    group_stride: int
    shard: bool
    remote: bool
    rounds: int  # in one host call


class Task(NamedTuple):
    number: int
    mode: str
    rows: int
    graph: Graph

    @property
    def batch_inputs(self) -> dict[str, Node]:
        return {name: self.graph.nodes[index] for name, index in self.graph.inputs.items() if not is_state(name)}

    @property
    def outputs(self) -> dict[str, Node]:
        return {name: self.graph.nodes[index] for name, index in self.graph.outputs}


def tasks_of(program: Program) -> list[Task]:
    tasks: list[Task] = []
    for mode in ("train", "eval", "predict"):
        for rows, graph in sorted(getattr(program, mode).items()):
            tasks.append(Task(len(tasks) + 1, mode, rows, graph))
    return tasks


def is_state(name: str) -> bool:
    return name.startswith(("model/", "optimizer/"))


def carrier(dtype: str) -> str:
    """The type in which values are streamed and stored. The IPU has no 64-bit types."""
    return "float32" if dtype.startswith("float") else "int32"


def stream_key(name: str, node: Node) -> str:
    """Tasks share a stream where name, type and shape agree."""
    return f"{name} {carrier(node.dtype)} {list(node.shape)}"
