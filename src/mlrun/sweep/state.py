"""How each trial of a sweep stands, read from the folder. Only a few numbers are kept for each."""

import contextlib
import json
import re
import statistics
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from mlrun.errors import InputError
from mlrun.files import create_json, is_file, read_regular, write_atomically
from mlrun.launchers.queue import Queue
from mlrun.launchers.submissions import read_submission, submission_path
from mlrun.runs.record import FINISHED, LIVE
from mlrun.runs.run import Run, amended, read_or_unstarted, unstarted
from mlrun.sweep.plan import Plan, Point, Slot, grid_points, read_plan, trial_name, trial_number
from mlrun.tasks.kinds import recorded_kind

LEADERS = 3  # how many settings `sweep.confirm` runs again
_PLACEMENT = re.compile(r"tags|trackers|(launcher|engine)(\..*)?|(data|command)\..*(path|root|dir|file|folder)")
_HALTED = ".halted"


class Trial(NamedTuple):
    status: str = "queued"
    step: int = 0
    total_steps: int | None = None  # None until it has begun, and 0 where its length is not known
    value: float | None = None  # the best monitored one
    error: str | None = None
    stack: tuple[int, ...] = ()
    changed: tuple[tuple[str, Any], ...] = ()  # what a resume of this trial alone had set by its best step


class SweepState:
    def __init__(self, folder: Path, plan: Plan | None = None) -> None:
        self.folder, self.plan = folder, plan or read_plan(folder)
        self.trials = [Trial()] * self.plan.trials
        self.monitor, self.mode = "", "min"  # known once a trial has begun
        self.failures: dict[int, str] = {}  # seen by this process, and on a full disk recorded nowhere else
        self._proposed: dict[int, Point] = {}
        self._monitor_is_settled = False

    def adopt(self, plan: Plan) -> "SweepState":
        """Goes on under a plan that may have gained trials."""
        self.plan = plan
        self.trials += [Trial()] * (plan.trials - len(self.trials))
        return self

    def follow_plan(self) -> "SweepState":
        """Takes in the confirming trials that another process may have added."""
        return self.adopt(read_plan(self.folder)) if self.plan.fresh_seeds else self

    def refresh(self, numbers: Iterable[int] | None = None, queue: Queue | None = None) -> "SweepState":
        """Reads these trials again, or all that are not finished. `queue` adds what the launcher knows."""
        for number in self.unfinished() if numbers is None else numbers:
            run = self.run(number, queue)
            facts = run.record
            # Without validation it is the last training loss, but a command may yet report val/loss.
            may_report_more = run.status in LIVE and not recorded_kind(facts.tier, facts.data).knows_metrics
            monitor = facts.monitor or ("val/loss" if may_report_more else "train/loss")
            value = run.best["metrics"].get(monitor) if run.best else None
            # Which of a command's metrics is meant may show only as it reports them.
            if facts.mode and not self._monitor_is_settled:
                self.monitor, self.mode = monitor, facts.mode
                self._monitor_is_settled = run.status in FINISHED and value is not None
            stack = tuple(map(trial_number, facts.stack))
            changed = _changed_before_best(run)
            self.trials[number] = Trial(run.status, run.step, facts.total_steps, value, run.error, stack, changed)
        return self

    def run(self, number: int, queue: Queue | None = None) -> Run:
        folder = self.trial_folder(number)
        try:
            run = read_or_unstarted(folder)
        except InputError as damage:  # which must not hide the other trials
            return unstarted(folder, "failed", str(damage))
        if number in self.failures and run.status not in (*FINISHED, "running"):
            return amended(run, "failed", error=self.failures[number])
        return queue.observed(run) if queue else run

    def trial_folder(self, number: int) -> Path:
        return self.folder / trial_name(number)

    def unfinished(self) -> list[int]:
        return [number for number, trial in enumerate(self.trials) if trial.status not in FINISHED]

    def with_jobs(self) -> list[int]:
        """The trials that run, or that a job is waiting to run."""
        live = [number for number, trial in enumerate(self.trials) if trial.status in LIVE]
        return [n for n in live if self.trials[n].status == "running" or is_file(submission_path(self.trial_folder(n)))]

    def repeats_of(self, index: int) -> list[Trial]:
        return [self.trials[number] for number in self.plan.trials_of(index)]

    def confirmations_due(self) -> list[Slot]:
        """The trials that `sweep.confirm` has yet to add, once the others have ended."""
        plan, means = self.plan, {}
        if not plan.fresh_seeds or self.counts().keys() - {*FINISHED, "failed"}:
            return []
        for index in range(plan.points):
            values = [each.value if each.status == "completed" else None for each in self.repeats_of(index)]
            if None not in values:
                means[index] = statistics.fmean(value for value in values if value is not None)
        leaders = sorted(means, key=means.__getitem__, reverse=self.mode == "max")[:LEADERS]
        # Those that led before the sweep grew keep their place, so they get every fresh seed too.
        leaders += [slot.point for slot in plan.slots if slot.fresh_seed is not None]
        seed = next((place for place, axis in enumerate(plan.repeated) if axis.key == "seed"), None)
        folds = [repeat for repeat in grid_points(plan.repeated) if seed is None or repeat[seed] == 0]
        wanted = (Slot(index, fold, each) for index in leaders for each in plan.fresh_seeds for fold in folds)
        added = set(plan.slots)
        return [slot for slot in dict.fromkeys(wanted) if slot not in added]

    @property
    def halted(self) -> bool:
        """Whether a trial has shown that none could be ranked, so that no more are to begin."""
        return is_file(self.folder / _HALTED)

    def set_halted(self, halted: bool) -> None:
        if halted:
            with contextlib.suppress(OSError):  # the next trial meets the same trouble, and reports it
                write_atomically(self.folder / _HALTED, b"")
        else:
            (self.folder / _HALTED).unlink(missing_ok=True)

    def counts(self) -> Counter[str]:
        return Counter(trial.status for trial in self.trials)

    def outcome(self) -> str:
        """The sweep's status, if nothing is working on it."""
        counts = self.counts()
        if counts["failed"] and self.halted:
            return "failed"
        if counts["interrupted"] or counts["queued"] or counts["running"] or self.confirmations_due():
            return "interrupted"
        return "failed" if counts["failed"] or counts["lost"] else "completed"

    def status(self, sweep: Run) -> str:
        counts = self.counts()
        if sweep.status == "running" or counts["running"]:
            return "running"
        if self.with_jobs() or self._is_submitting_confirmations():
            return "queued"
        return "lost" if sweep.status == "lost" and self.unfinished() else self.outcome()

    def point(self, index: int) -> Point | None:
        """None if the search has not got that far."""
        if self.plan.sampler != "tpe":
            return self.plan.planned_point(index)
        if index not in self._proposed:
            path = self._point_file(index)
            try:
                self._proposed[index] = tuple(json.loads(read_regular(path)))
            except FileNotFoundError:
                return None
            except (ValueError, TypeError) as error:
                raise InputError(f"{path} is damaged. Restore it from a copy.") from error
        return self._proposed[index]

    def point_at(self, number: int) -> Point | None:
        """A trial's point."""
        return self.point(self.plan.point_of(number))

    def propose(self, index: int, point: Point) -> Point:
        """The first proposal for an index stands."""
        create_json(self._point_file(index), point)
        standing = self.point(index)
        assert standing is not None
        return standing

    def overrides(self, number: int) -> dict[str, object]:
        point = self.point_at(number)
        return {} if point is None else self.plan.settings(point, number)

    def _is_submitting_confirmations(self) -> bool:
        """The last job of a search does that after its own trial has ended."""
        if not self.plan.fresh_seeds or self.outcome() != "interrupted":
            return False
        queue, submissions = Queue(), map(read_submission, map(self.trial_folder, range(self.plan.trials)))
        return any(each and not each.cancelled and queue.holds(each) for each in submissions)

    def _point_file(self, index: int) -> Path:
        return self.folder / ".points" / f"{index}.json"


def _changed_before_best(run: Run) -> tuple[tuple[str, Any], ...]:
    best = run.best["step"] if run.best else 0
    changes = (each for each in run.record.changes if each["step"] < best and not _PLACEMENT.fullmatch(each["key"]))
    return tuple((each["key"], each["new"]) for each in changes)
