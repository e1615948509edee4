"""Continuing a run in its folder. Nothing there changes until every check has passed."""

import contextlib
import logging
from collections.abc import Sequence
from pathlib import Path

from mlrun.config.schema import Config, load_config
from mlrun.errors import InputError
from mlrun.experiment.execute import Observer, execute
from mlrun.experiment.extension import redated
from mlrun.experiment.ranks import on_every_rank
from mlrun.experiment.task_runner import TaskRunner
from mlrun.files import write_atomically
from mlrun.runs import notes
from mlrun.runs.run import Run, read_run
from mlrun.runs.signals import catching_signals
from mlrun.runs.writer import RunWriter
from mlrun.tasks.assemble import own_runner
from mlrun.tasks.runner import Runner

log = logging.getLogger(__name__)


def resume_run(folder: Path, overrides: Sequence[str], observer: Observer, current_code: bool = False) -> Run:
    config = saved_config(folder, overrides) if overrides else None
    if config and config.run_id not in (None, folder.name):
        raise InputError("run_id cannot change on resume. To rename a run, rename its folder while it is stopped.")
    return continue_run(folder, config, observer, current_code)


def continue_run(folder: Path, config: Config | None, observer: Observer, current_code: bool = False) -> Run:
    """Continues under `config`, or under the run's own."""
    return on_every_rank(
        lambda: config or saved_config(folder),
        lambda: _continue_run(folder, config, observer, current_code),
    )


@notes.collecting()
def _continue_run(folder: Path, config: Config | None, observer: Observer, current_code: bool) -> Run:
    with contextlib.closing(RunWriter.reopen(folder)) as writer:
        saved = saved_config(folder)
        with (own_runner(saved) or TaskRunner).resuming(writer, saved, config, current_code) as runner:
            if runner is None:
                return read_run(folder)
            with catching_signals() as stop:
                step = take_over(runner, writer)
                observer.announce({"run": f"{folder}, from step {step:,}", **runner.describe(folder)})
                return execute(runner, writer, observer, stop)


def take_over(runner: Runner, writer: RunWriter) -> int:
    """Records the changes, marks the run as running here, and returns the step that it goes on from."""
    try:
        step = runner.rewind(writer)
        for change in runner.changes:
            log.info("From step %d on, %s is %s (it was %s).", step + 1, change.key, change.new, change.old)
        if runner.changes:  # first, so that after a kill the next resume finds them there and records them
            write_atomically(writer.folder / "config.yaml", runner.config_file())
        new = [{"step": step, **change._asdict()} for change in runner.changes]
        writer.claim(**runner.facts(), changes=[*redated(writer.record.changes, step), *new])
    except OSError as error:
        raise InputError(f"Cannot write to {writer.folder}: {error.strerror}. Mend that and resume again.") from error
    return step


def saved_config(folder: Path, overrides: Sequence[str] = ()) -> Config:
    path = folder / "config.yaml"
    if not path.is_file():
        raise InputError(f"{folder} has lost its config.yaml. Restore it from a copy.")
    return load_config(str(path), overrides)[0]
