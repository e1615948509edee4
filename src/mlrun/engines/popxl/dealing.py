"""Deals microbatches out to rounds and replicas, and lays them out as the streams that rounds.py lists."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from mlrun.data.source import Microbatch
from mlrun.engines.popxl.limits import narrowed
from mlrun.engines.popxl.rounds import Layout, Task, carrier, input_nodes, is_state
from mlrun.graph import Arrays, Graph, Node
from mlrun.training.engine import Step

T = TypeVar("T")


class Round(NamedTuple):
    task: Task
    batches: Sequence[Microbatch]  # of each size, at most one for each replica
    fresh: bool = True
    ends: Step | None = None  # the step whose update follows
    loss_scale: float = 1.0

    def placed(self) -> Iterator[tuple[int, Microbatch]]:
        """Each microbatch with its replica."""
        taken: Counter[int] = Counter()
        for batch in self.batches:
            yield taken[batch.rows], batch
            taken[batch.rows] += 1


def in_groups(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while group := list(itertools.islice(remaining, size)):
        yield group


def training_rounds(microbatches: Sequence[Microbatch], replicas: int) -> list[list[Microbatch]]:
    """A round runs its sizes from the largest down, so it takes microbatches for as long as that keeps their order."""
    rounds: list[list[Microbatch]] = []
    for batch in microbatches:
        last = rounds[-1] if rounds else []
        if last and batch.rows <= last[-1].rows and sum(each.rows == batch.rows for each in last) < replicas:
            last.append(batch)
        else:
            rounds.append([batch])
    return rounds


def input_streams(
    call: Sequence[Round], graphs: Mapping[int, Graph], update_inputs: Mapping[str, Node], layout: Layout
) -> Arrays:
    """Arrays of (rounds, replicas, ...). The worker gives zeros to a stream that is left out."""
    task, streams = call[0].task, dict[str, np.ndarray]()

    def stream(key: str, dtype: str = "int32", shape: tuple[int, ...] = ()) -> np.ndarray:
        if key not in streams:
            streams[key] = np.zeros((task.rounds, layout.replicas, *shape), carrier(dtype))
        return streams[key]

    for number, each in enumerate(call):
        for replica, batch in each.placed():
            for name, node in input_nodes(graphs[batch.rows]).items():
                if is_state(name):
                    continue
                if batch.arrays[name].shape != node.shape:
                    raise ValueError(f"{name} has shape {batch.arrays[name].shape}, not the traced {node.shape}")
                key = f"{batch.rows}/in/{name}"
                stream(key, node.dtype, node.shape)[number, replica] = narrowed(name, batch.arrays[name])
            stream(f"{batch.rows}/real")[number, replica] = 1
        if task.mode != "train":
            continue
        stream("fresh")[number] = stream(f"{each.batches[0].rows}/first")[number, 0] = each.fresh
        stream("scale", "float32")[number] = each.loss_scale
        if each.ends is not None:
            stream("apply")[number], stream("count")[number] = 1, len(each.ends.microbatches)
            for name, node in update_inputs.items():
                if name.startswith("hyper/"):
                    stream(name, node.dtype, node.shape)[number] = each.ends.hyper[name]
    return streams
