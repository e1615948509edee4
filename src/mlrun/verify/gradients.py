"""`mlrun gradcheck`: a user's model and loss on a real batch or, without a config, all of mlrun's own ops."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mlrun.autograd.tracing import UnrepeatableError
from mlrun.checks.diagnosis import ModelSubject, first_fault
from mlrun.checks.differences import compare
from mlrun.checks.report import Check, Report
from mlrun.config.schema import AutoEngine, Config, load_config
from mlrun.config.user_code import importing_from, roots_for
from mlrun.engines.numpy.engine import NumpyEngine
from mlrun.engines.torch.engine import TorchEngine
from mlrun.errors import InputError
from mlrun.graph import Graph
from mlrun.tasks.assemble import assemble
from mlrun.tasks.building import choose_engine
from mlrun.tasks.detection import has_rows
from mlrun.tasks.task import Task, Unsupported
from mlrun.training.engine import Engine
from mlrun.verify.builtin import check_builtin
from mlrun.verify.cases import PRIMITIVE_CASES
from mlrun.verify.verdicts import PARITY, compared_note, distance, engine_name, is_reference, verdict

ROWS = 8  # more rows only bring more kinks
MAX_FULL = 200_000
REPEATABLE = "the forward pass repeats"
NO_FLOAT64 = "The check needs float64, in which this model does not run."


def gradcheck(conf: str | os.PathLike[str] | None = None, overrides: Sequence[str] = (), full: bool = False) -> Report:
    """Checks gradients as `mlrun gradcheck` does. The report is true if it passed, so `assert gradcheck(...)` works."""
    config, folder = load_config(None if conf is None else os.fspath(conf), overrides)
    keys = {each.partition("=")[0] for each in overrides}
    if conf is None and all(key.partition(".")[0] in ("engine", "seed") for key in keys):
        return check_builtin(at_full_precision(choose_engine(config, "numpy")), config.seed, full)
    rows = None if "trainer.batch_size" in keys else ROWS
    return check_model(config, roots_for(folder), full, rows)


def check_model(config: Config, roots: Sequence[Path], full: bool = False, rows: int | None = ROWS) -> Report:
    with importing_from(roots if config.uses_user_code else []), tempfile.TemporaryDirectory() as scratch:
        try:
            return _check(config, Path(scratch), full, rows)
        except InputError as error:
            if not isinstance(error.__cause__, UnrepeatableError):
                raise
            return Report([Check(REPEATABLE, "failed", str(error.__cause__))])


def at_full_precision(engine: Any) -> Any:
    """For torch, also in one process and on a device that has float64."""
    plain: dict[str, Any] = {"devices": 1, "num_nodes": 1, "precision": None, "compile": False}
    plain |= {"shard": False, "group_size": None, "tf32": False}
    if isinstance(engine, AutoEngine):
        keys = {key: value for key, value in engine.keys.items() if key not in plain}
        if keys.get("accelerator") in ("mps", "gpu"):
            keys["accelerator"] = at_full_precision(TorchEngine(accelerator=keys["accelerator"])).accelerator
        return AutoEngine(keys)
    if isinstance(engine, TorchEngine):
        engine = dataclasses.replace(engine, **plain)
        return dataclasses.replace(engine, accelerator="cpu") if engine.resolved().accelerator == "mps" else engine
    return dataclasses.replace(engine, precision=None) if getattr(engine, "precision", None) else engine


def _check(config: Config, scratch: Path, full: bool, rows: int | None) -> Report:
    engine = at_full_precision(config.engine)
    narrow = isinstance(engine, Engine) and not engine.has_float64
    wide = dataclasses.replace(
        config, dtype="float64", engine=NumpyEngine(compile=False) if narrow else engine, trackers=()
    )
    as_written = dataclasses.replace(config, engine=engine, trackers=())
    try:
        task = _assemble_small(wide, scratch, rows if has_rows(config) else None)
    except InputError as error:
        assemble(as_written, scratch)  # which raises too, unless float64 is the cause
        return Report([Check("gradients", "skipped", f"{NO_FLOAT64} {error}")])
    if isinstance(task.engine, NumpyEngine) and task.engine.traces and not narrow:
        # On the executor that the run itself would take, whatever the smaller batch has chosen.
        compiled = assemble(dataclasses.replace(config, trackers=()), scratch).engine.compiled
        task = dataclasses.replace(task, engine=dataclasses.replace(task.engine, compile=compiled))
    try:
        report = task.check_gradients(lambda subject: _examine(subject, task, full))
    except Unsupported as reason:
        return Report([Check("gradients", "skipped", str(reason))])
    if narrow and report:
        report.checks.append(compare_with_numpy(assemble(as_written, scratch)))
        report.notes.append(compared_note(engine))
    return report


def _assemble_small(config: Config, scratch: Path, rows: int | None) -> Task:
    trainer = config.trainer
    if rows and (trainer.microbatch_size or trainer.batch_size or rows + 1) > rows:
        smaller = config.with_trainer(microbatch_size=rows)
        with contextlib.suppress(InputError):  # some models depend on their batch size, or choose it themselves
            return assemble(smaller, scratch)
    return assemble(config, scratch)


def _examine(subject: ModelSubject, task: Task, full: bool) -> Report:
    if full and (size := sum(array.size for array in subject.start.values())) > MAX_FULL:
        raise InputError(f"--full takes up to {MAX_FULL:,} values, and the model has {size:,}. Check a narrower one.")
    subject.gradient(subject.start)
    first, *again = (subject.value(subject.start) for _ in range(3))
    if not np.isfinite(first):
        return Report([Check("the loss is finite", "failed", f"It is {first} on the first batch. Check the inputs.")])
    if any(abs(each - first) > 1e-13 * abs(first) for each in again):
        cause = f"It gave {first!r}, then {again[0]!r}: it reads a random source, or a state, that mlrun does not seed."
        return Report([Check(REPEATABLE, "failed", cause)])
    checks, seed = [Check(REPEATABLE, "passed")], task.config.seed
    unreached = subject.unreached
    for name, finding in compare(subject, seed, full).items():
        check = verdict(name.removeprefix("model/"), [finding])
        if name not in unreached or check.status == "failed":
            checks.append(check)
    listed = {check.name for check in checks}
    absent = [path for name in sorted(unreached) if (path := name.removeprefix("model/")) not in listed]
    checks += [Check(path, "warning", "It gets no gradient, so it is never trained.") for path in absent]
    if any(check.status == "failed" for check in checks):
        checks.append(_diagnose(subject, task.engine, seed))
    compiled = ["The gradients are those of the compiled code, which this run would use."]
    return Report(checks, [*subject.notes(), *(compiled if task.engine.compiled else ())])


def _diagnose(subject: ModelSubject, engine: Engine, seed: int) -> Check:
    if fault := first_fault(subject.ops(), seed):
        return Check(fault.op, "failed", str(fault), dataclasses.asdict(fault))
    if not is_reference(engine) and subject.graph:
        return _blame_engine(subject.graph, engine, seed)
    cause = "Each op's own backward is right. Look for a value taken from .data, or a hook that changes a gradient."
    return Check("diagnosis", "inconclusive", cause)


def _blame_engine(graph: Graph, engine: Engine, seed: int) -> Check:
    lines = {node.op: node.line for node in reversed(graph.nodes) if node.op in PRIMITIVE_CASES}
    for check in check_builtin(engine, seed, names=lines).checks:
        if check.status == "failed":
            return dataclasses.replace(check, detail=f"{check.detail} The model calls it at {lines[check.name]}.")
    return Check("diagnosis", "inconclusive", f"Each primitive is right on its own on {engine_name(engine)}.")


def compare_with_numpy(task: Task) -> Check:
    """For a task that every engine can open: the loss and gradient of its first microbatch, on its engine and NumPy."""
    (program, batch), engine, results = task.portable_sample(), task.engine, []
    for each in (NumpyEngine().resolved(), engine):
        with each.open(program, task.state) as session:
            results.append(session.gradients(batch))
    (outputs, ours), (their_outputs, theirs) = results
    apart = float(np.maximum(distance(ours, theirs), distance({"objective": outputs["objective"]}, their_outputs)))
    name, limit = f"{engine_name(engine)} agrees with numpy", PARITY[program.dtype]
    if apart <= limit:
        return Check(name, "passed", "", {"error": apart})
    worst = max(ours, key=lambda key: float(np.linalg.norm(ours[key] - theirs[key])))
    culprit = _blame_engine(program.graphs("train")[batch.rows], engine, task.config.seed)
    cause = f"The gradient is {apart:.2g} from NumPy's, most of all in {worst}. {culprit.name}: {culprit.detail}"
    return Check(name, "failed", cause, {"error": apart})
