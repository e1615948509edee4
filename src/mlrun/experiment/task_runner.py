"""The Runner of every Task: mlrun holds the State, and keeps it in checkpoints."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from mlrun.config.schema import Config
from mlrun.config.user_code import imported_files, importing_from, roots_on_resume
from mlrun.errors import users_code
from mlrun.experiment.calibrating import calibrate, evaluate_calibrated, needs_calibration
from mlrun.experiment.continuing import checkpoint_to_resume, inherit, require_continuable, rewound, without_best
from mlrun.experiment.data_facts import data_facts
from mlrun.experiment.extension import before_decay
from mlrun.experiment.ranks import fit_on_all_ranks, require_launcher
from mlrun.experiment.recorder import Recorder, progress_facts
from mlrun.experiment.source_checksum import source_checksum
from mlrun.files import to_json
from mlrun.graph import State
from mlrun.runs.checkpoint import Checkpoint, read_checkpoint
from mlrun.runs.checkpoints import Checkpoints
from mlrun.runs.description import restore_description
from mlrun.runs.lazy import in_memory
from mlrun.runs.provenance import versions
from mlrun.runs.record import FORMAT, RunRecord, checksum, code_record
from mlrun.runs.signals import StopRequest
from mlrun.runs.writer import RunWriter
from mlrun.tasks.assemble import assemble
from mlrun.tasks.changes import Change, allowed_changes, find_changes, settings_text
from mlrun.tasks.first_release import ARITHMETIC, corrected
from mlrun.tasks.init_from import weights_checksum
from mlrun.tasks.runner import Files, Listening, Runner, copies_of
from mlrun.tasks.task import Task
from mlrun.training.engine import ENGINE_STATE, TaskSession
from mlrun.training.loop import Loop, NullLogger, ScoringInterrupted, state_of
from mlrun.wording import plural

log = logging.getLogger(__name__)


class TaskRunner(Runner):
    """Use it while the user's code can be imported."""

    def __init__(self, task: Task, checkpoint: Checkpoint | None = None, changes: Sequence[Change] = ()) -> None:
        self.task, self.config, self.checkpoint, self.changes = task, task.config, checkpoint, changes
        self._new_code: Sequence[Path] = ()  # the roots whose modules are to replace the run's copies

    @classmethod
    @contextlib.contextmanager
    def resuming(
        cls, writer: RunWriter, saved: Config, config: Config | None, current_code: bool
    ) -> Iterator[Self | None]:
        folder, record, checkpoint = writer.folder, writer.record, checkpoint_to_resume(writer, saved)
        last = checkpoint if record.status == "completed" and checkpoint and checkpoint.step == record.step else None
        if not last or config or find_changes(saved, saved, folder):
            roots = roots_on_resume(folder, record.code, current_code) if saved.uses_user_code else []
            with importing_from(roots):
                task = assemble(inherit(config or saved, saved), folder, fresh=checkpoint is None)
                runner = cls(task, checkpoint, allowed_changes(saved, task.config, folder))
                require_continuable(task, writer, checkpoint, runner.changes)
                if not last or runner.changes:
                    require_launcher(task)
                    _leave_stack(task, writer)
                    runner._new_code = roots if current_code else []
                    yield runner
                    return
        with contextlib.suppress(OSError):
            rewound(folder, last)
        log.info("%s is already complete. To train it further, raise trainer.epochs or max_steps.", folder.name)
        yield None

    def describe(self, folder: Path) -> dict[str, str]:
        return self.task.describe()

    def settings(self) -> dict[str, Any]:
        return self.task.settings()

    def facts(self) -> dict[str, Any]:
        task, settings = self.task, self.task.loop_settings
        return {
            "format": FORMAT,
            "engine": task.engine.name,
            "tier": task.tier,
            "simulated": task.engine.simulated,
            **{key: task.tree[key].get("_target_") or task.tree[key]["name"] for key in ("model", "data")},
            "tags": list(task.config.tags),
            "total_steps": settings.total_steps,
            "steps_per_epoch": settings.steps_per_epoch,
            "branch_step": settings.branch_step,
            "monitor": settings.monitor,
            "mode": settings.mode,
            "versions": versions(),
            "arithmetic": ARITHMETIC,
            "fingerprint": task.fingerprint,
            "description": checksum(task.data.document()),
            "settings": settings_text(task.config),
        }

    def rehearse(self) -> dict[str, Any]:
        """Takes one step and validates briefly."""
        loop = self.task.for_dry_run().start_loop(NullLogger())
        loop.total_steps = 1
        with users_code("The first step failed"), self.task.open(self.task.state) as session:
            session.fit(loop)
        if loop.failure:
            raise loop.failure
        return {"train/loss": None, **loop.progress.metrics}

    def contents(self, roots: Sequence[Path]) -> tuple[dict[str, Any], Files]:
        task, config = self.task, self.config
        require_launcher(task)
        imported = roots if config.uses_user_code else []
        code = code_record(imported, imported_files(imported))
        facts = {
            **data_facts(task),
            "code": code,
            "init_fingerprint": weights_checksum(config.trainer.init_from),
            "source": source_checksum(config.data),
        }
        return facts, {"data.json": to_json(task.data.document(), indent=2).encode(), **copies_of(code)}

    def rewind(self, writer: RunWriter) -> int:
        task, folder, checkpoints = self.task, writer.folder, Checkpoints(writer.folder)
        for name, version in versions().items():
            if (before := writer.record.versions.get(name, version)) != version:
                log.warning("%s was %s and is now %s, so rounding may differ.", name, before, version)
        checkpoints.tidy()
        if checkpoint := self.checkpoint:
            checkpoint = rewound(folder, before_decay(task, writer.record, checkpoints, checkpoint))
            checkpoint = corrected(task, folder, writer.record.arithmetic, checkpoint)
            if any(change.voids_best for change in self.changes):
                checkpoint = without_best(checkpoints, checkpoint)
            self.checkpoint, writer.record = checkpoint, writer.record.updated(**progress_facts(checkpoint.record))
        else:
            checkpoints.remove_unnamed_parts()
        restore_description(folder, task.data.document())
        if self._new_code:
            self.replace_code(writer, code_record(self._new_code, imported_files(self._new_code)))
        return checkpoint.step if checkpoint else 0

    def train(self, writer: RunWriter, listening: Listening, stop: StopRequest) -> dict[str, Any]:
        task, checkpoint = self.task, self.checkpoint
        state = starting_state(task, checkpoint)
        with contextlib.closing(Recorder(writer, task.loop_settings, checkpoint)) as recorder:
            loop = task.start_loop(recorder, checkpoint)
            stop.calls(loop.interrupt)
            if checkpoint is None:
                loop.save(state)
                if task.engine.processes > 1:
                    recorder.flush()  # the other ranks start from it
            with task.reading(loop), task.open(state) as session, listening(loop) as recorder.listeners:
                fit_on_all_ranks(task, writer.folder, (state, checkpoint), session, loop, stop)
                return conclude(task, loop, recorder, stop, contextlib.nullcontext(session))


def starting_state(task: Task, checkpoint: Checkpoint | None) -> State:
    state = stored_state(task, checkpoint) if checkpoint else task.state
    if task.engine.name == "torch":
        return state
    own = f"{ENGINE_STATE}{task.engine.name}/"
    return {name: array for name, array in state.items() if name.startswith(own) or not name.startswith(ENGINE_STATE)}


def conclude(
    task: Task,
    loop: Loop,
    recorder: Recorder,
    stop: StopRequest,
    engine: contextlib.AbstractContextManager[TaskSession],
) -> dict[str, Any]:
    """What run.json is to say of a Loop that is done. The engine is entered only to calibrate or test."""
    settings, progress = loop.settings, loop.progress
    recorder.flush()
    if loop.failure:
        raise loop.failure
    if not loop.finished:
        return {"status": "interrupted", "signal": stop.number}
    if loop.stopped_early:
        log.info(
            "Stopped early: %s has not improved in %s.", settings.monitor, plural(progress.since_best, "validation")
        )
    if progress.best is None:
        log.warning("%s was never finite, so there is no best checkpoint; use the last.", settings.monitor)
    fitted = {}
    if "test" in settings.scored_splits or needs_calibration(task):
        with engine as session:

            def load(which: str) -> None:
                session.load(stored_state(task, read_checkpoint(getattr(recorder.checkpoints, which), lazy=True)))

            try:
                fitted = calibrate(task, session, loop, load)
                if "test" in settings.scored_splits:
                    load("best" if progress.best else "last")
                    calibration = fitted.get(str(progress.best["step"] if progress.best else progress.step), {})
                    loop.log("test", evaluate_calibrated(task, session, "test", calibration, loop))
            except ScoringInterrupted:
                return {"status": "interrupted", "signal": stop.number}
    return {"status": "completed", **progress_facts(vars(progress)), **({"calibration": fitted} if fitted else {})}


def stored_state(task: Task, checkpoint: Checkpoint) -> State:
    return state_of(checkpoint) if task.reads_lazily else in_memory(state_of(checkpoint))


def _leave_stack(task: Task, writer: RunWriter) -> None:
    if writer.record.stack:
        writer.record = RunRecord.of(writer.record.document("stack"))
        if not task.engine.compiled:
            log.warning("%s began in a stack of trials and goes on alone, so rounding may differ.", writer.folder.name)
