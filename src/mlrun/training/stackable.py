"""Which trials can train as one model, how many of them should, and their Program."""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from mlrun.autograd.stacking import can_stack, outline, stack_graphs
from mlrun.data.source import Batches
from mlrun.graph import Graph, Program
from mlrun.training.engine import Engine
from mlrun.training.feed import Feed
from mlrun.training.settings import TrainerSettings

# Fewer trials gain too little to give up the exact bytes of `mlrun train`, and more gain nothing further.
MIN_TRIALS, MAX_TRIALS = 4, 64
# Settings of the trainer that act on one trial's own numbers, and never on when things happen to all.
OWN_SETTINGS = ("clip_norm", "clip_value", "ema_decay", "early_stop_patience", "init_from", "init_skip")
_NEVER_SHAPES = ("seed", *(f"trainer.{name}" for name in OWN_SETTINGS))


def may_shape_the_model(key: str, value: Any) -> bool:
    """Whether trials that differ in this swept value may have unlike Graphs."""
    section = key.partition(".")[0]
    is_number = isinstance(value, float) and section in ("model", "loss", "vars")
    is_hyperparameter = section == "scheduler" or (
        section == "optimizer" and key not in ("optimizer", "optimizer.name")
    )
    return not (is_number or is_hyperparameter or key in _NEVER_SHAPES)


def stack_key(feed: Feed, trainer: TrainerSettings) -> Hashable | None:
    """Equal for trials that, on the same data, can share a stack; and None for one that can be in no stack."""
    program, source = feed.program, feed.source
    if not isinstance(program, Program) or not isinstance(source, Batches) or source.workers:
        return None
    graphs = (*program.train.values(), *program.eval.values(), program.update)
    if not all(map(can_stack, graphs)):
        return None
    timing = tuple(item for item in vars(trainer).items() if item[0] not in OWN_SETTINGS)
    return tuple(map(outline, graphs)), timing


def stack_limit(engine: Engine, program: Program) -> int:
    """How many such trials one stack should hold. Large ones gain nothing, since arithmetic fills their steps."""
    fitting = min(MAX_TRIALS, engine.stack_bytes // _footprint(program))
    return fitting if fitting >= 2 * MIN_TRIALS else 1


def _footprint(program: Program) -> int:
    """About how many bytes one trial's step works on: its State, its gradients and its activations."""
    train = program.train[max(program.train)]
    computed = [node for node in train.nodes if node.op not in ("input", "reshape", "transpose")]
    nodes = (*computed, *(node for node in (*train.nodes, *program.update.nodes) if node.op == "input"))
    return sum(node.size * np.dtype(node.dtype).itemsize for node in nodes)


def stack_programs(programs: Sequence[Program]) -> Program:
    def stacked(mode: str) -> Mapping[int, Graph]:
        graphs = [getattr(program, mode) for program in programs]
        return {rows: stack_graphs([each[rows] for each in graphs]) for rows in graphs[0]}

    update = stack_graphs([program.update for program in programs])
    return dataclasses.replace(programs[0], train=stacked("train"), eval=stacked("eval"), predict={}, update=update)
