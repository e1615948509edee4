"""A user's own rule on each engine. Its gradients are drawn, so it is checked also where only torch runs the model."""

import dataclasses
import importlib.util
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mlrun import nn
from mlrun.autograd import Tensor
from mlrun.checks.report import Check
from mlrun.config.options import option_class
from mlrun.data.keys import Key, stream
from mlrun.data.source import Microbatch
from mlrun.engines.numpy.engine import NumpyEngine
from mlrun.errors import InputError
from mlrun.graph import Program, State
from mlrun.optim.checks import is_shipped
from mlrun.optim.rules import SGD, Group
from mlrun.tasks.portable.forward import Forward
from mlrun.tasks.portable.tracing import traced_program
from mlrun.tasks.task import Task
from mlrun.training.engine import Engine, Step
from mlrun.training.settings import TrainerSettings
from mlrun.verify.verdicts import distance, engine_name, is_reference

_STEPS, _REPLICAS, _LARGEST = 8, 2, 100_000
_TOLERANCE = {"float64": 1e-8, "float32": 1e-5}


def check_own_rule(name: str, task: Task) -> Check:
    said = []
    for engine in _engines():
        dtype = "float64" if engine.has_float64 else "float32"
        program, state, steps = _subject(task, dtype)
        try:
            engine.check(program)
        except InputError as refusal:
            said.append(f"{engine_name(engine)} cannot run it: {refusal}")
            continue
        whole, half = _after(engine, program, state, steps), len(steps) // 2
        resumed = _after(engine, program, _after(engine, program, state, steps[:half]), steps[half:])
        expected = _after(NumpyEngine(compile=False).resolved(), program, state, steps)
        for key, array in expected.items():
            what = "the weight" if key.startswith("model/") else f"the slot {key.split('/')[1]}"
            if not np.isfinite(array).all():
                return Check(name, "failed", f"It makes {what} infinite or NaN from ordinary gradients, in {dtype}.")
            if whole[key].tobytes() != resumed[key].tobytes():
                return Check(name, "failed", f"On {engine_name(engine)}, {what} differs after a resume.")
            if not (apart := distance({key: array}, whole)) <= _TOLERANCE[dtype]:
                cause = "It may magnify rounding, as a difference of nearly equal numbers does."
                return Check(name, "failed", f"On {engine_name(engine)}, {what} is {apart:.2g} from NumPy's. {cause}")
        if not is_reference(engine):
            said.append(f"{engine_name(engine)} within {_TOLERANCE[dtype]:g} of numpy in {dtype}.")
    return Check(name, "passed", " ".join([f"{len(steps)} steps, also with a resume.", *said]))


def _engines() -> Iterator[Engine]:
    yield from (NumpyEngine(compile=compiled).resolved() for compiled in (False, True))
    if importlib.util.find_spec("torch"):
        yield option_class("engine", "torch")(accelerator="cpu").resolved()
    yield option_class("engine", "popxl")(device="sim", replicas=_REPLICAS, shard=True).resolved()


def own_groups(task: Task) -> list[tuple[tuple[int, ...], Group]]:
    """Each shape that a rule of the user's trains, with its settings: the small ones, or else the smallest."""
    if not task.optimization:
        return []
    update = task.optimization.update
    found = dict.fromkeys(
        (tuple(task.state[f"model/{path}"].shape), Group(match="*", optimizer=rule, weight_decay=group.weight_decay))
        for path, group in update.trained.items()
        if not is_shipped(rule := update.rule_of(path))
    )
    limit = max(_LARGEST, min((math.prod(shape) for shape, _ in found), default=0))
    return [(shape, group) for shape, group in found if math.prod(shape) <= limit]


class _Slopes(nn.Module):
    """Its gradient is its input, and so the same on every engine."""

    def __init__(self, weights: Sequence[np.ndarray]) -> None:
        self.weights = [nn.Parameter(each) for each in weights]

    def forward(self, **x: Tensor) -> Any:
        return sum((weight * x[f"slope{n}"]).reshape(1, -1).sum(1) for n, weight in enumerate(self.weights))


def _subject(task: Task, dtype: str) -> tuple[Program, State, list[Step]]:
    assert task.optimization
    own, rng, schedule = own_groups(task), stream(task.config.seed), task.optimization.schedule

    def draw(step: int, part: int) -> Microbatch:
        slopes = {f"x/slope{n}": rng.normal(size=(1, *shape)).astype(dtype) for n, (shape, _) in enumerate(own)}
        return Microbatch(slopes | {"weight": np.full(1, 1 / _REPLICAS, dtype)}, 1, Key(0, "train", step, part))

    model = _Slopes([rng.normal(size=(1, *shape)).astype(dtype)[0, ...] for shape, _ in own])
    groups = tuple(dataclasses.replace(group, match=f"weights.{n}") for n, (_, group) in enumerate(own))
    # SGD trains nothing. It holds the run's rate, and a momentum for a schedule to cycle.
    rule, samples = SGD(lr=schedule.lr, momentum=0.9, groups=groups), [(draw(0, 0), draw(0, 1))]
    program, update, state = traced_program(
        Forward(model, lambda output, y: output, dtype),
        lambda mode: samples if mode == "train" else [],
        rule,
        TrainerSettings(),
    )
    steps = [
        Step([draw(n, part) for part in range(_REPLICAS)], update.hyperparameters(n, *schedule.at(n)), {}, n)
        for n in range(min(_STEPS, schedule.total_steps))
    ]
    return program, state, steps


def _after(engine: Engine, program: Program, state: State, steps: Sequence[Step]) -> State:
    with engine.open(program, state) as session:
        for step in steps:
            session.train([step])
        return session.state()
