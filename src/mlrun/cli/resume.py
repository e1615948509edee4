"""`mlrun resume`."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from mlrun.cli.arguments import Changes, CurrentCode, Detach, Json, RunName, RunsDir
from mlrun.cli.terminal import reporting, stdout_to_stderr
from mlrun.cli.views.run import finish_run, follow_job
from mlrun.errors import InputError
from mlrun.launchers.queue import find_run_or_sweep
from mlrun.runs.record import is_trial
from mlrun.runs.run import Run


def resume(
    run: RunName,
    settings: Changes = None,
    current_code: CurrentCode = False,
    runs_dir: RunsDir = Path("runs"),
    detach: Detach = False,
    as_json: Json = False,
) -> None:
    """Continue a run or a sweep in its folder, from its last checkpoints."""
    from mlrun.cli.views.progress import Display
    from mlrun.launchers import single

    with reporting(as_json):
        overrides = [each for each in settings or () if not each.startswith("runs_dir=")]
        places = [Path(each.partition("=")[2]).expanduser() for each in settings or () if each not in overrides]
        found = find_run_or_sweep(run, [runs_dir, *places][-1])
        if found.record.is_sweep:
            from mlrun.cli.views.sweep import finish_sweep
            from mlrun.cli.views.sweep_progress import SweepDisplay
            from mlrun.sweep.driver import resume_sweep

            if current_code:
                raise InputError("A sweep keeps its code, so that its trials stay comparable. Start another sweep.")
            with stdout_to_stderr():
                ending = resume_sweep(found.dir, overrides, SweepDisplay(), detach)
            finish_sweep(ending, as_json)
            return
        resume_one: Callable[..., Run] = single.resume
        if is_trial(found.dir):
            from mlrun.sweep.driver import resume_trial

            resume_one = resume_trial
        with stdout_to_stderr():
            resumed = resume_one(found, overrides, current_code, detach, Display(), partial(follow_job, detach=detach))
    finish_run(resumed, as_json)
