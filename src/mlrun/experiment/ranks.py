"""Data-parallel runs. Rank 0 owns the folder and decides; the other ranks train beside it and write nothing."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING

from mlrun.config.schema import AutoEngine, Config
from mlrun.config.user_code import ROOTS
from mlrun.engines.torch.engine import require_torch
from mlrun.engines.torch.launchers import Place, launched_place
from mlrun.errors import MlrunError, RunError, explain
from mlrun.experiment.follower import Job, follow, train_share
from mlrun.experiment.signals import StopRequest
from mlrun.graph import State
from mlrun.runs.checkpoint import Checkpoint
from mlrun.runs.run import Run, amended
from mlrun.settings import SettingError
from mlrun.tasks.task import Task
from mlrun.training.engine import Session
from mlrun.training.loop import Loop

if TYPE_CHECKING:
    from mlrun.engines.torch.rendezvous import Meeting

_ARRIVAL_SECONDS = 1800  # for the other ranks to load the data and build the model
_LAUNCHED: ContextVar["Meeting | None"] = ContextVar("meeting", default=None)


def on_every_rank(config: Callable[[], Config], lead: Callable[[], Run]) -> Run:
    """Calls `lead`, unless a launcher has made this process another rank: that one returns rank 0's result."""
    place = None if _LAUNCHED.get() else launched_place()
    if place is None or not _trains_together(config(), place):
        return lead()
    require_torch()
    from mlrun.engines.torch.rendezvous import Meeting

    meeting = Meeting.through_network(place)
    if place.rank:
        return amended(follow(meeting), followed=True)
    token = _LAUNCHED.set(meeting)
    ending: Run | MlrunError = RunError("Rank 0 has stopped.")
    try:
        ending = lead()
    except Exception as error:
        ending = error if isinstance(error, MlrunError) else RunError(explain(error))
        raise
    finally:
        _LAUNCHED.reset(token)
        with contextlib.suppress(RunError):
            meeting.post("ending", ending)
            # The store lives in this process. Ranks that have arrived read it at once, or are dead.
            seconds = 5 if meeting.has(*meeting.from_followers("arrived")) else 120
            meeting.wait(lambda: meeting.has(*meeting.from_followers("left")), seconds)
    return ending


def require_launcher(task: Task) -> None:
    nodes = getattr(task.engine, "num_nodes", 1)
    if nodes > 1 and not _LAUNCHED.get():
        raise SettingError(
            "engine.num_nodes",
            f"is {nodes}, but this is the only process. Start one for each device with torchrun or srun, "
            "or use launcher=slurm.",
        )


def fit_on_all_ranks(
    task: Task,
    folder: Path,
    start: tuple[State, Checkpoint | None],
    handle: Session,
    loop: Loop,
    stop: StopRequest,
) -> None:
    size = task.engine.processes
    if size == 1 or loop.done:
        with task.serving():
            handle.fit(loop)
        return
    launched = _LAUNCHED.get()
    with contextlib.nullcontext(launched) if launched else _local_followers(size) as meeting:
        meeting.post("job", Job(task.config, folder.absolute(), list(ROOTS.get()), task.fingerprint))
        ready = meeting.from_followers("ready")
        if not meeting.wait(lambda: loop.done or meeting.trouble() or meeting.has(*ready), _ARRIVAL_SECONDS):
            raise RunError(f"Not all {size} ranks were ready after {_ARRIVAL_SECONDS} seconds. See their output.")
        if loop.done:
            return
        if meeting.trouble():
            raise meeting.ranks.lost()
        meeting.post("go")
        with train_share(task, meeting, stop) as ranks:
            ranks.from_leader(start)
            handle.fit(loop)


def _trains_together(config: Config, place: Place) -> bool:
    keys = config.engine.keys if isinstance(config.engine, AutoEngine) else vars(config.engine)
    devices, nodes = int(keys.get("devices", 1)), int(keys.get("num_nodes", 1))
    if devices * nodes == 1 and place.launcher == "srun":  # tasks may well be separate runs
        return False
    if devices * nodes != place.size:
        raise SettingError(
            "engine.devices",
            f"is {devices} on {nodes} node{'s' * (nodes > 1)}, but {place.launcher} has started {place.size} "
            "processes. Use engine=torch, with one process for each device of engine.devices x engine.num_nodes.",
        )
    return True


@contextlib.contextmanager
def _local_followers(size: int) -> Iterator["Meeting"]:
    from mlrun.engines.torch.rendezvous import Meeting

    processes: list[subprocess.Popen[bytes]] = []
    own = set(map(str, ROOTS.get()))
    search = os.pathsep.join(os.path.abspath(entry) for entry in sys.path if entry not in own)
    with tempfile.TemporaryDirectory(prefix="mlrun-ranks-") as scratch:
        meeting = Meeting.through_file(Path(scratch), 0, size)
        meeting.check_processes = lambda: _first_death(processes)
        try:
            for rank in map(str, range(1, size)):
                command = [sys.executable, "-P", "-m", "mlrun.experiment.follower", scratch, str(os.getpid())]
                environment = os.environ | {"PYTHONPATH": search, "WORLD_SIZE": str(size)}
                environment |= {"RANK": rank, "LOCAL_RANK": rank}
                # In a session of its own, so that Ctrl-C reaches only the rank that saves.
                processes.append(
                    subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True)
                )
            yield meeting
            if meeting.has("go"):
                meeting.wait(lambda: all(each.poll() is not None for each in processes), 30)
        finally:
            for process in processes:
                process.kill()
                process.wait()


def _first_death(processes: list[subprocess.Popen[bytes]]) -> str | None:
    for rank, process in enumerate(processes, 1):
        if status := process.poll():
            how = f"was killed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
            return f"Rank {rank} {how}."
    return None
