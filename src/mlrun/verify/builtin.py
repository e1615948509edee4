"""Checks mlrun's own primitives, layers and losses on an engine."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from mlrun import nn
from mlrun.autograd import Tensor, concat
from mlrun.autograd.context import FLOAT, setting
from mlrun.checks.diagnosis import first_fault
from mlrun.checks.differences import Finding, compare
from mlrun.checks.progress import with_progress
from mlrun.checks.report import Check, Report
from mlrun.data.keys import Key, stream
from mlrun.data.source import Microbatch
from mlrun.engines.numpy.plan import Plan
from mlrun.graph import Program, State
from mlrun.optim.rules import SGD
from mlrun.tasks.portable.forward import Forward
from mlrun.tasks.portable.gradcheck import GraphSubject
from mlrun.tasks.portable.tracing import traced_program
from mlrun.training.engine import Engine
from mlrun.training.noise import with_noise
from mlrun.training.settings import TrainerSettings
from mlrun.verify.cases import LAYER_CASES, PRIMITIVE_CASES, Case
from mlrun.verify.verdicts import PARITY, compared_note, distance, engine_name, is_reference, verdict

CASES = PRIMITIVE_CASES | LAYER_CASES


class _CaseModel(nn.Module):
    """A case as a model: its inputs are parameters, and it gives its output summed with random weights."""

    def __init__(self, case: Case, rng: np.random.Generator) -> None:
        nn.manual_seed(int(rng.integers(2**32)))
        self.function = case.make()
        # Away from their starting ones and zeros, which would hide a fault in how they are used.
        for parameter in self.parameters():
            parameter.data = (parameter.data + rng.normal(size=parameter.shape) / 2).astype(FLOAT.get())
        draw = {
            "normal": lambda shape: rng.normal(size=shape),
            "positive": lambda shape: rng.uniform(0.5, 2, shape),
            "tied": lambda shape: rng.integers(-1, 2, shape),
        }[case.values]
        self.inputs = [nn.Parameter(np.asarray(draw(shape), FLOAT.get())) for shape in case.shapes]
        self._seed = int(rng.integers(2**32))

    def forward(self) -> Tensor:
        out = self.function(*self.inputs)
        return (out * stream(self._seed).normal(size=out.shape)).sum().reshape(1)


class _CaseModels(nn.Module):
    def __init__(self, trials: Iterable[_CaseModel]) -> None:
        self.trials = list(trials)

    def forward(self, x: Any) -> Tensor:
        return concat([trial() for trial in self.trials]).reshape(1, -1)


def _program(cases: Sequence[tuple[str, int]], seed: int, dtype: str) -> tuple[Program, State, Microbatch]:
    with setting(FLOAT, np.dtype(dtype)):
        model = _CaseModels(_CaseModel(CASES[name][number], stream(seed, name, number)) for name, number in cases)
    batch = Microbatch({"x": np.zeros(1, dtype), "weight": np.ones(1, dtype)}, 1, Key(seed, "train", 0, 0))
    forward = Forward(model, lambda output, y: output.sum(1), dtype)
    program, _, state = traced_program(
        forward, lambda mode: [(batch, batch)] if mode == "train" else [], SGD(), TrainerSettings()
    )
    return program, state, with_noise(batch, program.train)


def check_builtin(engine: Engine, seed: int, full: bool = False, names: Collection[str] = CASES) -> Report:
    differenced = engine if engine.has_float64 and not is_reference(engine) else None
    checks = [
        _check_by_differences(name, differenced, seed, full) for name in with_progress(names, "Primitives and layers")
    ]
    if is_reference(engine):
        return Report(checks)
    # Differences say nothing of an engine's forward pass, nor of which way it breaks a tie.
    apart = _distances_from_numpy([check.name for check in checks], engine, seed)
    limit = PARITY["float64" if engine.has_float64 else "float32"]
    for index, check in enumerate(checks):
        facts = {**check.facts, "from_numpy": apart[check.name]}
        if check.status != "failed" and not apart[check.name] <= limit:
            how_far = f"{apart[check.name]:.2g} from NumPy's, over {limit:g}"
            detail = f"On {engine_name(engine)} its value or gradient is {how_far}."
            check = Check(check.name, "failed", detail)
        checks[index] = dataclasses.replace(check, facts=facts)
    return Report(checks, [] if engine.has_float64 else [compared_note(engine)])


def _check_by_differences(name: str, engine: Engine | None, seed: int, full: bool) -> Check:
    findings: list[Finding] = []
    for number in range(len(CASES[name])):
        program, state, batch = _program([(name, number)], seed, "float64")
        with engine.open(program, state) if engine else contextlib.nullcontext() as session:
            subject = GraphSubject(program.train[1], state, batch, program.trainable, session)
            findings += compare(subject, seed, full).values()
        # Its own calls are checked alone too, since a fault in the sum around them could cancel theirs.
        failed = verdict(name, findings).status == "failed"
        suspects = [op for op in subject.ops() if op.name == name or failed]
        if fault := first_fault(sorted(suspects, key=lambda op: op.name != name), seed, full):
            return Check(name, "failed", str(dataclasses.replace(fault, place="")), {"op": fault.op})
    return verdict(name, findings)


def _distances_from_numpy(names: Sequence[str], engine: Engine, seed: int) -> Mapping[str, float]:
    """All cases go in one Program, since an engine may take long to compile each."""
    cases = [(name, number) for name in names for number in range(len(CASES[name]))]
    program, state, batch = _program(cases, seed, "float64" if engine.has_float64 else "float32")
    engine.check(program)
    with engine.open(program, state) as session:
        their_outputs, theirs = session.gradients(batch)
    outputs, ours = Plan(program.train[1], program.trainable).run(state | batch.arrays)
    apart = dict.fromkeys(names, 0.0)
    for index, (name, _) in enumerate(cases):
        grads = {key: grad for key, grad in ours.items() if key.startswith(f"model/trials.{index}.")}
        value, their_value = ({"value": each["prediction"][0, index]} for each in (outputs, their_outputs))
        apart[name] = float(np.maximum(apart[name], distance(grads | value, theirs | their_value)))
    return apart
