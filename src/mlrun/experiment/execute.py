"""Trains an assembled experiment in its run folder, and leaves the folder saying how that ended."""

import contextlib
import logging
import signal
from collections.abc import Callable, Iterator
from typing import Any

from mlrun.config.interpolation import as_written
from mlrun.errors import RunError, explain, trace
from mlrun.experiment.calibrating import calibrate, evaluate_calibrated, needs_calibration
from mlrun.experiment.ranks import fit_on_all_ranks
from mlrun.experiment.recorder import Recorder, progress_facts
from mlrun.experiment.signals import StopRequest
from mlrun.files import write_atomically
from mlrun.graph import State
from mlrun.runs import notes
from mlrun.runs.checkpoint import Checkpoint, read_checkpoint
from mlrun.runs.lazy import in_memory
from mlrun.runs.metric_log import Record
from mlrun.runs.run import Run
from mlrun.runs.trackers import tracking
from mlrun.runs.writer import RunWriter
from mlrun.tasks.task import Task
from mlrun.training.engine import ENGINE_STATE, Session
from mlrun.training.loop import Loop, ScoringInterrupted, state_of
from mlrun.wording import plural

log = logging.getLogger(__name__)

Listener = Callable[[Record], None]


class Observer:
    """Is told of a run's progress. This base class shows nothing."""

    def announce(self, facts: dict[str, str]) -> None:
        pass

    @contextlib.contextmanager
    def watching(self, loop: Loop) -> Iterator[Listener]:
        yield lambda record: None


def execute(task: Task, writer: RunWriter, checkpoint: Checkpoint | None, observer: Observer, stop: StopRequest) -> Run:
    """Returns the run however it ended: completed, interrupted or failed."""
    return finishing(writer, stop, lambda: _train(task, writer, checkpoint, observer, stop))


def finishing(writer: RunWriter, stop: StopRequest, train: Callable[[], dict[str, Any]]) -> Run:
    """Records what `train` returns of the run's ending, or what it raises."""
    try:
        with notes.keeping(writer):
            ending = train()
    except KeyboardInterrupt:
        ending = {"status": "interrupted", "signal": stop.number or signal.SIGINT}
    except (Exception, SystemExit) as error:
        ending = {"status": "failed", "error": explain(error)}
        with contextlib.suppress(OSError, RunError):
            writer.require_ownership()
            write_atomically(writer.folder / "traceback.txt", trace().encode(errors="replace"))
    return writer.finish(**ending)


def stored_state(task: Task, checkpoint: Checkpoint) -> State:
    return state_of(checkpoint) if task.reads_lazily else in_memory(state_of(checkpoint))


def starting_state(task: Task, checkpoint: Checkpoint | None) -> State:
    state = stored_state(task, checkpoint) if checkpoint else task.state
    if task.engine.name == "torch":
        return state
    own = f"{ENGINE_STATE}{task.engine.name}/"
    return {name: array for name, array in state.items() if name.startswith(own) or not name.startswith(ENGINE_STATE)}


@contextlib.contextmanager
def listeners(task: Task, writer: RunWriter, loop: Loop, observer: Observer) -> Iterator[list[Listener]]:
    trackers = tracking(task.config.trackers, writer.folder, as_written(task.settings()))
    with observer.watching(loop) as watching, trackers as tracked:
        yield [watching, tracked]


def conclude(
    task: Task, loop: Loop, recorder: Recorder, stop: StopRequest, engine: contextlib.AbstractContextManager[Session]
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


def _train(
    task: Task, writer: RunWriter, checkpoint: Checkpoint | None, observer: Observer, stop: StopRequest
) -> dict[str, Any]:
    state = starting_state(task, checkpoint)
    with contextlib.closing(Recorder(writer, task.loop_settings, checkpoint)) as recorder:
        loop = task.start_loop(recorder, checkpoint)
        stop.on_signal = loop.interrupt
        if stop.number:
            loop.interrupt()
        if checkpoint is None:
            loop.save(state)
            if task.engine.processes > 1:
                recorder.flush()  # the other ranks start from it
        with (
            task.reading(loop),
            task.open(state) as session,
            listeners(task, writer, loop, observer) as recorder.listeners,
        ):
            fit_on_all_ranks(task, writer.folder, (state, checkpoint), session, loop, stop)
            return conclude(task, loop, recorder, stop, contextlib.nullcontext(session))
