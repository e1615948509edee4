"""Writing a Loop's records and checkpoints to its run folder, at as little cost to training as there can be."""

import contextlib
import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from mlrun.runs.checkpoint import Checkpoint
from mlrun.runs.checkpoints import Checkpoints, Retention, saving_in
from mlrun.runs.draft import Draft
from mlrun.runs.metric_log import MetricLog, Record
from mlrun.runs.parts import SMALL_BYTES, StoredArray
from mlrun.runs.writer import RunWriter
from mlrun.training.loop import LoopSettings

# A small model's epoch may take less time than writing its checkpoint. Saving changes no number.
WRITE_EVERY_SECONDS = 2
_HELD_BYTES = 2**24  # a larger checkpoint is never copied


class Recorder:
    """The Loop's Logger. Nothing is sure to be on the disk, or its failure known, before `flush` or `close`.

    Small checkpoints that come within `interval` seconds of a write are held in memory, unless the run asks for one
    every so many steps. The next write leaves the folder as writing each would have.
    """

    def __init__(
        self,
        writer: RunWriter,
        settings: LoopSettings,
        checkpoint: Checkpoint | None,
        interval: float = WRITE_EVERY_SECONDS,
    ) -> None:
        self._writer, self.checkpoints = writer, Checkpoints(writer.folder)
        self._retention = Retention(settings.trainer.keep_checkpoints, settings.branch_step)
        self._interval = 0 if settings.trainer.checkpoint_every_steps else interval
        # A stack's first weights can be held too, where a resume would build them again from the config alone.
        can_resume = checkpoint or (writer.record.stack and not settings.trainer.init_from)
        self._written_at = time.monotonic() if can_resume else -math.inf
        self._held: list[Checkpoint] = []
        self._background = ThreadPoolExecutor(1, "mlrun-checkpoints")
        self._committing: Future[None] | None = None
        self.listeners: list[Callable[[Record], None]] = []
        step, count = (checkpoint.step, checkpoint.record["records"]) if checkpoint else (0, 0)
        with saving_in(writer.folder):
            self._log = MetricLog(writer.folder, step, count)

    def log(self, record: Record) -> None:
        if self._committing and self._committing.done():
            self._wait()
        with saving_in(self._writer.folder):
            timed = self._log.append(record)
        for listener in self.listeners:
            listener(timed)

    def save(self, checkpoint: Checkpoint) -> None:
        if time.monotonic() - self._written_at < self._interval and _can_be_held(checkpoint):
            copies = {name: np.array(array) for name, array in checkpoint.arrays.items()}
            self._held = self._retention.kept([*self._held, dataclasses.replace(checkpoint, arrays=copies)])
        else:
            self._write(self._retention.kept([*self._held, checkpoint]))

    def flush(self) -> None:
        if self._held:
            self._write(self._held)
        self._wait()

    def close(self) -> None:
        with contextlib.closing(self._log), self._background:
            self.flush()

    def _write(self, checkpoints: Sequence[Checkpoint]) -> None:
        self._held = []
        self._wait()
        with saving_in(self._writer.folder), contextlib.ExitStack() as cleanup:
            self._writer.require_ownership()
            self._log.restore()
            drafts = []
            for checkpoint in checkpoints:
                drafts.append(Draft(self.checkpoints.folder, checkpoint))
                cleanup.callback(drafts[-1].discard)
            newest = checkpoints[-1]
            arguments = drafts, newest.best_step, progress_facts(newest.record), cleanup.pop_all()
        if newest.nbytes < SMALL_BYTES:
            self._commit(*arguments)
        else:
            self._committing = self._background.submit(self._commit, *arguments)
        # The first trained weights are written at once, so that there is a best to look at. A stack has too many.
        if newest.step or self._writer.record.stack:
            self._written_at = time.monotonic()

    def _commit(
        self, drafts: Sequence[Draft], best_step: int | None, facts: dict[str, Any], cleanup: contextlib.ExitStack
    ) -> None:
        with saving_in(self._writer.folder), cleanup:
            for draft in drafts:
                draft.finish()
            self._log.sync()  # a checkpoint must never count records that a power cut could lose
            self._writer.require_ownership()
            self.checkpoints.commit(drafts, best_step, self._retention)
            self._writer.update(**facts)

    def _wait(self) -> None:
        """Raises what the write in the background has raised."""
        committing, self._committing = self._committing, None
        if committing:
            committing.result()


def progress_facts(record: dict[str, Any]) -> dict[str, Any]:
    """What run.json repeats of the Loop's record."""
    return {key: record[key] for key in ("step", "metrics", "best")}


def _can_be_held(checkpoint: Checkpoint) -> bool:
    """Shards are on the disk already."""
    arrays = checkpoint.arrays.values()
    return checkpoint.nbytes <= _HELD_BYTES and not any(isinstance(array, StoredArray) for array in arrays)
