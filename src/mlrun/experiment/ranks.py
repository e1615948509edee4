"""Rank 0 of a run on several processes. It holds the folder and decides; the other ranks only train beside it."""

import contextlib
import dataclasses
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING

from mlrun.config.schema import AutoEngine, Config
from mlrun.config.user_code import ROOTS
from mlrun.engines.torch.cluster import ClusterEnvironment, detect_cluster
from mlrun.engines.torch.engine import require_torch
from mlrun.errors import MlrunError, RunError, explain
from mlrun.graph import State
from mlrun.runs.checkpoint import Checkpoint, read_checkpoint
from mlrun.runs.checkpoints import Checkpoints
from mlrun.runs.lazy import in_memory
from mlrun.runs.run import Run, amended
from mlrun.runs.signals import StopRequest
from mlrun.settings import SettingError
from mlrun.tasks.task import Task
from mlrun.training.engine import TaskSession
from mlrun.training.loop import Loop, state_of
from mlrun.wording import plural

if TYPE_CHECKING:
    from mlrun.engines.torch.rank_store import RankStore
    from mlrun.engines.torch.ranks import Ranks

_READY_SECONDS = 1800  # for the other ranks to load the data and build the model
_LAUNCHED: ContextVar["RankStore | None"] = ContextVar("store", default=None)  # set under torchrun or srun


def on_every_rank(config: Callable[[], Config], on_rank_zero: Callable[[], Run]) -> Run:
    """Calls `on_rank_zero`, unless a launcher has made this process another rank: that one returns rank 0's result."""
    cluster = None if _LAUNCHED.get() else detect_cluster()
    if cluster is None or not _is_one_run(config(), cluster):
        return on_rank_zero()
    require_torch()
    from mlrun.engines.torch.rank_store import RankStore
    from mlrun.experiment.worker_rank import run_launched_worker

    store = RankStore.of_launcher(cluster)
    if cluster.rank:
        return amended(run_launched_worker(store), on_worker_rank=True)
    token = _LAUNCHED.set(store)
    result: Run | MlrunError = RunError("Rank 0 has stopped.")
    try:
        result = on_rank_zero()
    except Exception as error:
        result = error if isinstance(error, MlrunError) else RunError(explain(error))
        raise
    finally:
        _LAUNCHED.reset(token)
        with contextlib.suppress(RuntimeError):
            store.set("result", result)
            store.wait_for(lambda: store.all_arrived("left"), 5)  # since the store may live in this process
    return result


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
    session: TaskSession,
    loop: Loop,
    stop: StopRequest,
) -> None:
    size = task.engine.processes
    if size == 1 or loop.done:
        with task.serving():
            session.fit(loop)
        return
    from mlrun.experiment.worker_rank import Job, fit_as_rank, training_together

    launched = _LAUNCHED.get()
    with contextlib.nullcontext(launched) if launched else _local_workers(size) as store:
        store.set("job", Job(task.config, folder.absolute(), list(ROOTS.get()), task.fingerprint))
        if not store.wait_for(lambda: loop.done or store.failure() or store.all_arrived("ready"), _READY_SECONDS):
            raise RunError(f"Not all {size} ranks were ready after {_READY_SECONDS} seconds. See their output.")
        if loop.done:
            return
        if store.failure():
            raise store.lost_rank()
        store.set("go")
        with training_together(task, store, stop) as ranks:
            _send_start(task, folder, *start, ranks)
            fit_as_rank(task, folder, session, loop, ranks)


def _send_start(task: Task, folder: Path, state: State, checkpoint: Checkpoint | None, ranks: "Ranks") -> None:
    """Ranks that see the run's folder read what they need from there, a tensor at a time."""
    path = checkpoint.path if checkpoint and checkpoint.path else Checkpoints(folder).last
    is_shared = all(ranks.gather(ranks.broadcast(path).exists()))
    if not is_shared and getattr(task.engine, "shard", False):
        raise RunError(
            f"With engine.shard every rank writes to {folder}, but not all see it. Put runs_dir on a shared disk."
        )
    if not (is_shared and task.reads_lazily):
        state = in_memory(state)
    elif checkpoint is None:
        state = state_of(read_checkpoint(path, lazy=True))
    rest = checkpoint and {name: each for name, each in checkpoint.arrays.items() if name not in state}
    ranks.broadcast((state, checkpoint and dataclasses.replace(checkpoint, arrays=rest or {})))


def _is_one_run(config: Config, cluster: ClusterEnvironment) -> bool:
    keys = config.engine.keys if isinstance(config.engine, AutoEngine) else vars(config.engine)
    devices, nodes = int(keys.get("devices", 1)), int(keys.get("num_nodes", 1))
    if devices * nodes == 1 and cluster.launcher == "srun":  # tasks may well be separate runs
        return False
    if devices * nodes != cluster.world_size:
        raise SettingError(
            "engine.devices",
            f"is {devices} on {plural(nodes, 'node')}, but {cluster.launcher} has started {cluster.world_size} "
            "processes. Use engine=torch, with one process for each device of engine.devices x engine.num_nodes.",
        )
    return True


@contextlib.contextmanager
def _local_workers(size: int) -> Iterator["RankStore"]:
    from mlrun.engines.torch.local_ranks import LocalRanks
    from mlrun.engines.torch.rank_store import RankStore

    roots = set(map(str, ROOTS.get()))
    search = os.pathsep.join(os.path.abspath(entry) for entry in sys.path if entry not in roots)
    with tempfile.TemporaryDirectory(prefix="mlrun-ranks-") as scratch:
        store = RankStore.in_folder(Path(scratch), 0, size)
        arguments = ["-P", "-m", "mlrun.experiment.worker_rank", scratch, str(os.getpid())]
        with contextlib.closing(LocalRanks(size, arguments, {"PYTHONPATH": search})) as workers:
            workers.start()
            store.dead_process = workers.first_death
            yield store
            if store.has("go"):
                workers.wait(30, period=0.02)
