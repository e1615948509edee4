"""`mlrun verify`: mlrun's promises, tried on the first steps of the user's own config."""

import dataclasses
import importlib.util
import logging
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mlrun.autograd.tracing import UnrepeatableError
from mlrun.checks.progress import quietly
from mlrun.checks.report import Check, Report
from mlrun.config.options import option_class
from mlrun.config.schema import Config, load_config
from mlrun.config.user_code import importing_from, roots_for
from mlrun.engines.numpy.engine import NumpyEngine
from mlrun.errors import InputError, MlrunError
from mlrun.runs.metric_log import read_records
from mlrun.tasks.assemble import assemble
from mlrun.tasks.task import Task, Unsupported
from mlrun.training.engine import Engine
from mlrun.verify.gradients import NO_FLOAT64, at_full_precision, check_model, compare_with_numpy
from mlrun.verify.rules import check_own_rule, own_groups
from mlrun.verify.short_runs import ShortRuns, first_difference, first_unequal_file
from mlrun.verify.verdicts import PARITY, engine_name, is_reference

log = logging.getLogger(__name__)

STEPS = 8
TOLERANCE = 1e-8  # between float64 runs that differ only in the order of their sums
GRADIENTS, SAME_SEED, RESUME = "gradients", "the same seed gives the same bytes", "a kill resumes to the same bytes"
ENGINES, CROSSING, MICROBATCHES = "engines agree", "a checkpoint crosses engines", "microbatches change nothing"
_NUMPY = NumpyEngine(compile=False)
OWN_RULE = "your rule holds on every engine"
_UNSEEDED = "Something reads a random source or a clock that mlrun does not seed, such as np.random.default_rng()."


def verify(conf: str | os.PathLike[str] | None, overrides: Sequence[str] = ()) -> Report:
    """Checks a config as `mlrun verify` does. The report is true if it passed, so `assert verify(...)` works."""
    config, folder = load_config(None if conf is None else os.fspath(conf), overrides)
    config, roots = dataclasses.replace(config, trackers=()), roots_for(folder)
    with tempfile.TemporaryDirectory(prefix="mlrun-verify-") as scratch:
        try:
            with importing_from(roots if config.uses_user_code else []):
                task = assemble(config, Path(scratch, "trial"))
        except InputError as error:
            if not isinstance(error.__cause__, UnrepeatableError):
                raise
            others = (GRADIENTS, RESUME, ENGINES, CROSSING, MICROBATCHES)
            skipped = [
                Check(name, "skipped", "The model, the rule or the schedule does not repeat itself.") for name in others
            ]
            return Report([Check(SAME_SEED, "failed", str(error.__cause__)), *skipped])
        return Report(list(_Verification(task, config, ShortRuns(Path(scratch), roots)).checks()))


class _Verification:
    def __init__(self, task: Task, written: Config, runs: ShortRuns) -> None:
        self._task, self._written, self._runs = task, written, runs
        assert isinstance(task.config.engine, Engine)
        self._engine = task.config.engine  # as a config holds it, not yet tied to a folder
        self._steps = min(STEPS, task.loop_settings.total_steps)
        every_step = {"log_every_steps": 1, "checkpoint_every_steps": 1, "keep_checkpoints": STEPS + 1}
        self._config = task.config.with_trainer(**every_step, early_stop_patience=None)
        if "val" in task.loop_settings.scored_splits:
            briefly = {"validate_every_epochs": None, "validate_every_steps": 3, "max_val_batches": 2}
            self._config = self._config.with_trainer(**briefly)
        self._finished: dict[str, Path] = {}

    def checks(self) -> Iterator[Check]:
        yield _attempt(GRADIENTS, self._gradients)
        yield (same := _attempt(SAME_SEED, self._same_seed))
        rest = {
            RESUME: self._resume,
            ENGINES: self._engines,
            CROSSING: self._crossing,
            MICROBATCHES: self._microbatches,
        }
        for name, check in rest.items():
            if same.status in ("passed", "warning"):
                yield _attempt(name, check)
            else:
                yield Check(name, "skipped", "Runs cannot be compared until one repeats itself.")
        if own_groups(self._task):
            yield _attempt(OWN_RULE, lambda name: check_own_rule(name, self._task))

    def _gradients(self, name: str) -> Check:
        with quietly():
            report = check_model(self._written, self._runs.roots)
        if all(check.status == "skipped" for check in report.checks):
            raise Unsupported(report.checks[0].detail)
        if report.passed:
            warned = [check.name for check in report.checks if check.status == "warning"]
            detail = f"{len(report.checks) - len(warned)} of {len(report.checks)} checks passed."
            zero = [f"No gradient, or zero: {', '.join(warned)}."] if warned else []
            return Check(name, "passed", " ".join([detail, *zero, *report.notes]))
        worst = max(
            reversed(report.checks), key=lambda check: (check.status == "failed", check.status == "inconclusive")
        )
        return Check(name, worst.status, f"{worst.name}: {worst.detail} `mlrun gradcheck` shows more.")

    def _same_seed(self, name: str) -> Check:
        again = self._runs.run("again", self._config, self._steps)
        return self._same_bytes(name, again, f"{self._steps} steps on {self._engine}.", _UNSEEDED)

    def _resume(self, name: str) -> Check:
        step = min(self._steps, 5)
        self._runs.kill("killed", self._config, step)
        resumed = self._runs.run("killed", self._config, self._steps)
        cause = "Something that changes as the model trains is kept where no checkpoint holds it, such as in a global."
        return self._same_bytes(name, resumed, f"SIGKILL during step {step}.", cause)

    def _same_bytes(self, name: str, other: Path, passed: str, cause: str) -> Check:
        found = first_difference(self._plain(), other)
        if found is None and (step := first_unequal_file(self._plain(), other)) is not None:
            rest = (
                f"The weights and the log agree, but other saved state differs after step {step}, as a clock's would."
            )
            return Check(name, "warning", f"{passed} {rest}", {"step": step})
        return _conclude(name, found, passed, cause)

    def _engines(self, name: str) -> Check:
        said = []
        for engine in self._others():
            if engine.has_float64:
                found = first_difference(self._wide(_NUMPY), self._wide(engine), TOLERANCE)
                pair = f"numpy and {engine_name(engine)}"
                said.append(f"{pair} within {TOLERANCE:g} over {self._steps} steps in float64.")
                if found:
                    return _conclude(name, found, "", f"That is between {pair}, in float64.")
            else:
                with quietly(), importing_from(self._runs.roots if self._config.uses_user_code else []):
                    task = assemble(self._on(engine, self._config.dtype), self._runs.scratch / "trial")
                    check = compare_with_numpy(task)
                if check.status != "passed":
                    return dataclasses.replace(check, name=name)
                said.append(f"{check.name} on the loss and gradient, to {PARITY['float32']:g}.")
        return Check(name, "passed", " ".join(said))

    def _crossing(self, name: str) -> Check:
        said, half = [], self._steps // 2
        if not half:
            raise Unsupported("The run has only one step.")
        for engine in self._others():
            wide = engine.has_float64
            config = self._on(engine, "float64" if wide else self._config.dtype)
            self._runs.run(f"from-{engine.name}", config, half)
            crossed = self._runs.run(f"from-{engine.name}", self._on(_NUMPY, config.dtype), self._steps)
            if wide:
                found = first_difference(self._wide(engine), crossed, TOLERANCE)
            else:  # float32 runs drift apart, so only the step from the shared weights is compared
                unbroken = self._plain() if engine == self._engine else self._once(engine.name, config)
                ours, theirs = (_loss_at(folder, half + 1) for folder in (unbroken, crossed))
                close = math.isclose(ours, theirs, rel_tol=PARITY["float32"])
                found = None if close else (half + 1, "the loss", abs(ours - theirs))
            said.append(f"From {engine_name(engine)} to numpy after step {half}.")
            if found:
                return _conclude(name, found, "", said[-1])
        return Check(name, "passed", " ".join(said))

    def _microbatches(self, name: str) -> Check:
        comparing, size = self._task.comparing_microbatches(), self._task.microbatch_size
        if size == 1:
            raise Unsupported("A microbatch is already one row.")
        engine = at_full_precision(self._engine) if self._engine.has_float64 else _NUMPY
        smaller = self._on(engine, "float64").with_trainer(microbatch_size=math.ceil(size / 3))
        with comparing:
            try:
                whole = self._wide(engine)
            except InputError as error:  # the same config has run in its own dtype
                raise Unsupported(f"{NO_FLOAT64} {error}") from error
            found = first_difference(whole, self._runs.run("parts", smaller, self._steps), TOLERANCE)
        detail = f"Parts of {size} and of {smaller.trainer.microbatch_size} within {TOLERANCE:g} in float64."
        return _conclude(name, found, detail, "One row's loss or gradient depends on the other rows of its microbatch.")

    def _others(self) -> list[Engine]:
        """The engines to set beside NumPy. popxl is among them only where the config asks for it."""
        self._task.portable_sample()  # which refuses a model that only one engine runs
        engines = {} if is_reference(self._engine) else {self._engine.name: at_full_precision(self._engine)}
        if "torch" not in engines and all(map(importlib.util.find_spec, ("torch", "pytorch_lightning"))):
            engines["torch"] = option_class("engine", "torch")(accelerator="cpu")
        if not engines:
            raise Unsupported("Only the NumPy engine is installed.")
        return list(engines.values())

    def _on(self, engine: Engine, dtype: Any) -> Config:
        return dataclasses.replace(self._config, engine=engine, dtype=dtype)

    def _plain(self) -> Path:
        return self._once("plain", self._config)

    def _wide(self, engine: Engine) -> Path:
        name = "compiled" if engine.compiled else engine.name
        return self._once(f"{name}-float64", self._on(engine, "float64"))

    def _once(self, name: str, config: Config) -> Path:
        if name not in self._finished:
            self._finished[name] = self._runs.run(name, config, self._steps)
        return self._finished[name]


def _attempt(name: str, check: Callable[[str], Check]) -> Check:
    log.info("Checking: %s", name)
    try:
        return check(name)
    except Unsupported as reason:
        return Check(name, "skipped", str(reason))
    except MlrunError as error:
        return Check(name, "failed", str(error))


def _conclude(name: str, found: tuple[int, str, float] | None, passed: str, cause: str) -> Check:
    if found is None:
        return Check(name, "passed", passed)
    step, tensor, apart = found
    when = f"after step {step}" if step else "before the first step"
    by = f", by {apart:.2g}" if math.isfinite(apart) else ""
    return Check(
        name, "failed", f"The runs first differ {when}, in {tensor}{by}. {cause}", {"step": step, "tensor": tensor}
    )


def _loss_at(folder: Path, step: int) -> float:
    return next(record["loss"] for record in read_records(folder) if record["step"] == step)
