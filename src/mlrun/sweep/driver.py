"""Starting and resuming a sweep, with any launcher."""

import contextlib
import dataclasses
import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mlrun.checks.progress import quietly
from mlrun.config.schema import Config
from mlrun.errors import InputError, RunError
from mlrun.experiment.execute import Observer
from mlrun.launchers import single
from mlrun.launchers.backlog import Backlog
from mlrun.launchers.queue import Queue
from mlrun.launchers.snapshot import snapshot
from mlrun.launchers.submissions import submission_path
from mlrun.redaction import redact
from mlrun.runs import notes
from mlrun.runs.provenance import git_state, versions
from mlrun.runs.record import has_record
from mlrun.runs.run import Run, read_run
from mlrun.runs.signals import StopRequest, catching_signals
from mlrun.runs.writer import RunWriter, new_id, require_vacant, write_files
from mlrun.settings import SettingError
from mlrun.sweep.amending import amended, with_points
from mlrun.sweep.configs import launcher_of, runs_dir_of
from mlrun.sweep.confirmation import add_confirmations, with_fresh_seeds
from mlrun.sweep.jobs import ResumedTrialJob, await_trials, submit_rest
from mlrun.sweep.leaderboard import conclude, publish, republish
from mlrun.sweep.local.detaching import await_driver, detach_driver, is_detached
from mlrun.sweep.local.machine import describe_shares, divide, find_gpus
from mlrun.sweep.local.pool import Pool
from mlrun.sweep.overwrites import OverwriteWatch
from mlrun.sweep.plan import FORMAT, Plan, read_plan, trial_name, write_plan
from mlrun.sweep.planning import corner_configs
from mlrun.sweep.ranking import no_validation, notice_unshared
from mlrun.sweep.relocation import following_project
from mlrun.sweep.same_data import SameData
from mlrun.sweep.state import SweepState
from mlrun.sweep.trial import Trials
from mlrun.tasks.assemble import assemble
from mlrun.tasks.needs import is_built_in_on_numpy, record_names
from mlrun.training.machine import count_cores

log = logging.getLogger(__name__)


class SweepObserver:
    """Is told of a sweep's progress. This base class shows nothing."""

    def announce(self, state: SweepState, launch: str) -> None:
        pass

    @contextlib.contextmanager
    def watching(self, state: SweepState) -> Iterator[Callable[[], None]]:
        yield lambda: None


class Ending(NamedTuple):
    state: SweepState
    status: str
    signal: int | None = None


def check_first_trial(plan: Plan, first: Config) -> None:
    """Assembles the first trial, where that runs none of the user's code and takes no device."""
    if not plan.has_queue and is_built_in_on_numpy(first):
        with quietly():
            monitor = assemble(first, Path(first.runs_dir)).loop_settings.monitor
        if plan.search["pruner"] and not monitor:
            raise SettingError("sweep.pruner", "needs a validation split. Set data.val_fraction, or drop the pruner.")
        if plan.needs_validation and not monitor:
            raise no_validation()


def start_sweep(plan: Plan, first: Config, command: str, observer: SweepObserver, detach: bool = False) -> Ending:
    folder = Path(first.runs_dir, first.run_id or new_id("s"))
    if has_record(folder):
        return _continue(folder, lambda saved: _same_sweep(saved, plan, folder), observer, detach)
    require_vacant(folder, "sweep")
    launcher_of(plan).check(plan.layout, folder)
    check_first_trial(plan, first)
    facts = {
        "kind": "sweep",
        **record_names(first),
        "simulated": plan.layout.simulated,
        "tags": list(first.tags),
        "command": redact(command),
        "versions": versions(),
        "git": git_state(Path(plan.code["roots"][0])),
    }
    files = {"plan.json": plan.encode(), **snapshot(plan.code, launcher_of(plan).code_globs, folder.parent)}
    writer = RunWriter.create(folder, first.run_id is not None, facts, files)
    try:
        return _drive(writer, SweepState(writer.folder, plan), observer, detach)
    except InputError:
        first_trial = writer.folder / trial_name(0)
        if plan.has_queue and not submission_path(first_trial).exists() and not first_trial.exists():  # none accepted
            shutil.rmtree(writer.folder)
        raise


def resume_trial(
    run: Run,
    overrides: Sequence[str],
    current_code: bool,
    detach: bool,
    observer: Observer,
    submitted: single.Submitted,
) -> Run:
    """Resumes one trial as a run of its own, and brings the leaderboard up to date."""
    if not (run.dir / "run.json").exists():
        raise InputError(f"{run.id} never began. Resume its sweep: mlrun resume {run.dir.parent}")
    resumed = single.resume(run, overrides, current_code, detach, observer, submitted, ResumedTrialJob)
    if not resumed.record.on_worker_rank:
        republish(run.dir)
    return resumed


def resume_sweep(folder: Path, overrides: Sequence[str], observer: SweepObserver, detach: bool = False) -> Ending:
    if not overrides and is_detached(folder):
        return _await_driver(SweepState(folder).refresh(), observer, detach)
    return _continue(folder, lambda saved: amended(saved, overrides, folder), observer, detach)


@notes.collecting()
def _continue(folder: Path, change: Callable[[Plan], Plan], observer: SweepObserver, detach: bool) -> Ending:
    with contextlib.closing(RunWriter.reopen(folder, sweep=True)) as writer:
        saved = read_plan(folder)
        followed = following_project(saved, folder, runs_dir_of(saved))
        plan = change(followed)
        launcher_of(plan).check(plan.layout, folder)
        has_moved = plan.launcher["name"] != saved.launcher["name"]
        if has_moved and SweepState(folder, saved).refresh(queue=Queue()).with_jobs():
            raise InputError(f"{folder.name} still has jobs. Stop them first with `mlrun cancel {folder}`.")
        state = SweepState(folder, plan).refresh()
        if state.unfinished() or plan.compositions != followed.compositions:
            with quietly():
                roots = Trials(state).roots
            SameData(state).check_on_resume(roots)
        if plan.format < FORMAT and plan.points > 1 and (corners := corner_configs(plan)):
            notice_unshared(corners, state.monitor)
        if plan != saved:
            write_plan(folder, plan)
        state.set_halted(False)
        if (plan.has_queue and has_moved) or plan.code != followed.code:
            files = snapshot(plan.code, launcher_of(plan).code_globs, folder.parent)
            write_files(folder, {name: content for name, content in files.items() if not (folder / name).exists()})
        return _drive(writer, state, observer, detach)


def _same_sweep(saved: Plan, plan: Plan, folder: Path) -> Plan:
    def definition(each: Plan) -> Any:
        axes = [(axis.key, axis.kind, axis.values, axis.log) for axis in (*each.axes, *each.repeated)]
        trees = {name: {**frozen["tree"], "launcher": None} for name, frozen in each.compositions.items()}
        return axes, each.sampler, each.search, trees

    if definition(saved) != definition(plan) or plan.points < saved.points:
        raise InputError(f"run_id: {folder} is a sweep with other settings. Choose another run_id.")
    saved = with_fresh_seeds(with_points(saved, plan.points), len(plan.fresh_seeds))
    return dataclasses.replace(saved, launcher=plan.launcher)


def _drive(writer: RunWriter, state: SweepState, observer: SweepObserver, detach: bool) -> Ending:
    try:
        with contextlib.closing(writer), catching_signals() as stop, contextlib.ExitStack() as exits:
            writer.claim()
            exits.enter_context(notes.keeping(writer))
            if not state.refresh().unfinished():
                add_confirmations(state)
            if not state.plan.has_queue and not (detach and state.unfinished()):
                _run_pool(state, observer, stop)
                if not stop.number and (added := add_confirmations(state.refresh())):
                    _run_pool(state, observer, stop, added)
                writer.finish(status=state.refresh().outcome(), signal=stop.number, **publish(state))
                return Ending(state, state.outcome(), stop.number)
            try:
                if state.plan.has_queue:
                    observer.announce(state, submit_rest(state))
            finally:
                writer.finish(status="queued")
        if not state.plan.has_queue:
            observer.announce(state, detach_driver(state))
            return _await_driver(state, observer, detach)
        return _await_jobs(state, observer, detach, stop.number)
    except OSError as error:
        raise RunError(
            f"Cannot go on with {error.filename or state.folder}: {error.strerror}. Mend that and resume."
        ) from error


def _run_pool(state: SweepState, observer: SweepObserver, stop: StopRequest, added: Sequence[int] = ()) -> None:
    """Runs the trials that were just `added`, or else all that are unfinished."""
    numbers, plan = added or state.unfinished(), state.plan
    shares = divide(plan, len(numbers), count_cores(), find_gpus() if plan.layout.gpu else [])
    if not added:
        observer.announce(state, describe_shares(shares))
    for folder in map(state.trial_folder, numbers):
        Backlog(state.folder).take(folder.name)
        submission_path(folder).unlink(missing_ok=True)
    overwrites = OverwriteWatch(state, numbers)
    with observer.watching(state) as show:

        def look() -> None:
            overwrites.look()
            show()

        Pool(state, numbers, shares, stop).run(look)
    overwrites.look(is_last=True)


def _await_jobs(state: SweepState, observer: SweepObserver, detach: bool, number: int | None) -> Ending:
    """A signal ends only the waiting: the jobs go on."""
    if not number and not (detach and state.unfinished()):
        overwrites = OverwriteWatch(state, state.unfinished())
        number = _watch(state, observer, await_trials)
        overwrites.look(is_last=True)
    if not state.with_jobs():
        conclude(state)
    return Ending(state, state.status(read_run(state.folder)), number)


def _await_driver(state: SweepState, observer: SweepObserver, detach: bool) -> Ending:
    number = None if detach else _watch(state, observer, await_driver)
    sweep = read_run(state.folder)
    return Ending(state, state.follow_plan().refresh().status(sweep), number)


def _watch(state: SweepState, observer: SweepObserver, wait: Callable[..., None]) -> int | None:
    """Shows the trials until `wait` returns or a signal comes, and gives that signal."""
    with catching_signals() as stop, contextlib.suppress(KeyboardInterrupt), observer.watching(state) as show:

        def look() -> None:
            if stop.number:
                raise KeyboardInterrupt
            show()

        wait(state, look)
    return stop.number
