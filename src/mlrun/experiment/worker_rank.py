"""A rank other than 0: it builds the run that rank 0 describes, and trains its share of every batch."""

import contextlib
import logging
import math
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from mlrun.config.schema import Config
from mlrun.config.user_code import importing_from
from mlrun.data.workers import die_with
from mlrun.errors import InputError, MlrunError, RunError, explain
from mlrun.runs.run import Run
from mlrun.runs.shards import ShardWriter
from mlrun.runs.signals import StopRequest, catching_signals
from mlrun.tasks.assemble import assemble
from mlrun.tasks.task import Task
from mlrun.training.engine import TaskSession
from mlrun.training.loop import Loop, NullLogger

if TYPE_CHECKING:
    from mlrun.engines.torch.rank_store import RankStore
    from mlrun.engines.torch.ranks import Ranks


class Job(NamedTuple):
    config: Config
    folder: Path
    roots: list[Path]
    fingerprint: str


@contextlib.contextmanager
def training_together(task: Task, store: "RankStore", stop: StopRequest) -> Iterator["Ranks"]:
    """Surrounds `fit` on every rank, 0 included."""
    from mlrun.engines.torch.process_group import process_group

    cluster, accelerator = store.cluster, getattr(task.engine, "accelerator", "cpu")
    # Loader workers are forked first, so that none keeps a dead rank's sockets open.
    with task.serving(cluster.rank, cluster.world_size), process_group(store, accelerator) as ranks:
        yield ranks
        stop.number = next(filter(None, ranks.gather(stop.number)), None)


def fit_as_rank(task: Task, folder: Path, session: TaskSession, loop: Loop, ranks: "Ranks") -> None:
    if getattr(task.engine, "shard", False):
        loop.write_shards = ShardWriter(folder, ranks.rank, ranks.gather, own_host=ranks.rank != ranks.local_rank)
    session.fit(loop)


def run_launched_worker(store: "RankStore") -> Run:
    """Under torchrun or srun: trains if rank 0 does, and returns or raises rank 0's result."""
    with catching_signals() as stop:
        failure = _work(store, stop)
        result: Run | MlrunError = RunError(failure or "Rank 0 has died or cannot be reached.")
        with contextlib.suppress(RuntimeError):
            # Rank 0 may be scoring the test split; after a failure it is only recording that, or is dead.
            if store.wait_for(lambda: store.has("result"), 10 if failure else math.inf):
                result = store.get("result")
                store.arrive("left")
    if isinstance(result, MlrunError):
        raise result
    return result


def _work(store: "RankStore", stop: StopRequest) -> str | None:
    """Returns what went wrong, having told rank 0."""
    from mlrun.engines.torch.rank_store import LostRank

    notices = logging.getLogger("mlrun")
    level = notices.level
    notices.setLevel(logging.ERROR)  # rank 0 has given them
    try:
        store.wait_for(lambda: store.has("job") or store.has("result"))
        if store.has("job"):
            _train(store.get("job"), store, stop)
    except LostRank as error:
        return str(error)
    except (Exception, SystemExit) as error:
        store.report_failure(error)
        return explain(error)
    finally:
        notices.setLevel(level)
    return None


def _train(job: Job, store: "RankStore", stop: StopRequest) -> None:
    from mlrun.engines.torch.ranks import on_local_device

    with importing_from(job.roots):
        with on_local_device(store.cluster.local_rank):
            task = assemble(job.config, job.folder, fresh=False)
        if task.fingerprint != job.fingerprint:
            raise InputError("Its data is not the same as rank 0's. Every rank must load the same rows.")
        store.arrive("ready")
        store.wait_for(lambda: store.has("go") or store.has("result"))
        if not store.has("go"):
            return
        with training_together(task, store, stop) as ranks:
            ranks.gather(ranks.broadcast(None).exists())  # whether it sees the checkpoint
            state, checkpoint = ranks.broadcast(None)
            loop = task.start_loop(NullLogger(), checkpoint)
            stop.calls(loop.interrupt)
            with task.open(state) as session:
                fit_as_rank(task, job.folder, session, loop, ranks)


def _main(scratch: str, parent: str) -> None:
    """A rank that rank 0 has started. It exits with 0 after an error too, so that any other status means a death."""
    die_with(int(parent), lambda: shutil.rmtree(scratch, ignore_errors=True))
    with catching_signals() as stop:
        from mlrun.engines.torch.rank_store import RankStore

        _work(RankStore.in_folder(Path(scratch), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])), stop)
    if os.getppid() != int(parent):
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    _main(*sys.argv[1:])
