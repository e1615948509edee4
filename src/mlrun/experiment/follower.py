"""A rank other than 0: it builds the run that rank 0 describes, and trains its share of every batch."""

import contextlib
import logging
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mlrun.config.schema import Config
from mlrun.config.user_code import importing_from
from mlrun.data.workers import die_with
from mlrun.errors import InputError, MlrunError, RunError, explain, trace
from mlrun.experiment.signals import StopRequest, catching_signals
from mlrun.runs.run import Run
from mlrun.tasks.assemble import assemble
from mlrun.tasks.task import Task
from mlrun.training.loop import NullLogger

if TYPE_CHECKING:
    from mlrun.engines.torch.ranks import Ranks
    from mlrun.engines.torch.rendezvous import Meeting


class Job(NamedTuple):
    config: Config
    folder: Path
    roots: list[Path]
    fingerprint: str


@contextlib.contextmanager
def train_share(task: Task, meeting: "Meeting", stop: StopRequest) -> Iterator["Ranks"]:
    """What surrounds `fit` on every rank, 0 included."""
    accelerator = getattr(task.engine, "accelerator", "cpu")
    with task.serving(meeting.place.rank, meeting.place.size), meeting.in_group(accelerator) as ranks:
        try:
            yield ranks
        except RuntimeError as error:
            # A collective in Lightning's or the user's code fails too when a rank has gone.
            if "gloo" in str(error).lower() or "Dist" in type(error).__name__:
                raise ranks.lost() from error
            raise
        stop.number = next(filter(None, ranks.gather(stop.number)), None)


def follow(meeting: "Meeting") -> Run:
    """Under a launcher: trains if rank 0 does, and ends as it ends."""
    rank = meeting.place.rank
    with catching_signals() as stop:
        meeting.post(f"arrived/{rank}")
        failure = _take_part(meeting, stop)
        # Rank 0 may be scoring the test split; after a failure it is only recording that, or is dead.
        if not meeting.wait(lambda: meeting.has("ending"), 60 if failure else float("inf")):
            raise RunError(failure)
        ending = meeting.read("ending")
        with contextlib.suppress(RunError):
            meeting.post(f"left/{rank}")
    if isinstance(ending, MlrunError):
        raise ending
    return ending


def _take_part(meeting: "Meeting", stop: StopRequest) -> str | None:
    """Returns what went wrong, having told rank 0."""
    from mlrun.engines.torch.ranks import LostRank

    notices = logging.getLogger("mlrun")
    level = notices.level
    notices.setLevel(logging.ERROR)  # rank 0 has given them
    try:
        meeting.wait(lambda: meeting.has("job") or meeting.has("ending"))
        if meeting.has("job"):
            _train(meeting.read("job"), meeting, stop)
    except LostRank as error:
        return str(error)
    except (Exception, SystemExit) as error:
        with contextlib.suppress(RunError):
            meeting.post(f"error/{meeting.place.rank}", (explain(error), trace()))
        return explain(error)
    finally:
        notices.setLevel(level)
    return None


def _train(job: Job, meeting: "Meeting", stop: StopRequest) -> None:
    with importing_from(job.roots):
        with meeting.alone():
            task = assemble(job.config, job.folder, fresh=False)
        if task.fingerprint != job.fingerprint:
            raise InputError("Its data is not the same as rank 0's. Every rank must load the same rows.")
        meeting.post(f"ready/{meeting.place.rank}")
        meeting.wait(lambda: meeting.has("go") or meeting.has("ending"))
        if not meeting.has("go"):
            return
        with train_share(task, meeting, stop) as ranks:
            state, checkpoint = ranks.from_leader(None)
            loop = task.start_loop(NullLogger(), checkpoint)
            stop.on_signal = loop.interrupt
            if stop.number:
                loop.interrupt()
            with task.open(state) as session:
                session.fit(loop)


def _main(scratch: str, parent: str) -> int:
    """A rank that rank 0 has started on its own machine."""
    die_with(int(parent), lambda: shutil.rmtree(scratch, ignore_errors=True))
    with catching_signals() as stop:
        from mlrun.engines.torch.rendezvous import Meeting

        meeting = Meeting.through_file(Path(scratch), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
        failure = _take_part(meeting, stop)
    if os.getppid() != int(parent):
        shutil.rmtree(scratch, ignore_errors=True)
    return int(failure is not None)


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
