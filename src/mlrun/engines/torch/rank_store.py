"""torch's key-value store, through which ranks pass the job, a failure and the result outside the process group."""

import contextlib
import functools
import itertools
import json
import math
import os
import pickle
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from mlrun.engines.torch.cluster import LOOPBACK, ClusterEnvironment
from mlrun.errors import RunError, explain, trace

_RUNS = itertools.count()  # a job may train several runs, one after another


class LostRank(RunError):
    """This rank stops because another has."""


class RankStore:
    def __init__(self, cluster: ClusterEnvironment, store: dist.Store) -> None:
        self.cluster, self.store = cluster, store
        self.dead_process: Callable[[], str | None] = lambda: None  # set where rank 0 has started the others

    @classmethod
    def in_folder(cls, folder: Path, rank: int, size: int) -> "RankStore":
        """For one machine, where a private folder keeps out the other users who could reach a port."""
        return cls(ClusterEnvironment(rank, size, rank), dist.FileStore(str(folder / "store"), -1))

    @classmethod
    def of_launcher(cls, cluster: ClusterEnvironment) -> "RankStore":
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return cls(cluster, dist.PrefixStore(f"mlrun/{attempt}/{next(_RUNS)}", _rendezvous(cluster)))

    def set(self, key: str, value: Any = None) -> None:
        self.store.set(key, pickle.dumps(value))  # type: ignore[arg-type]

    def get(self, key: str) -> Any:
        return pickle.loads(self.store.get(key))

    def has(self, key: str) -> bool:
        return self.store.check([key])

    def arrive(self, point: str) -> None:
        self.set(f"{point}/{self.cluster.rank}")

    def all_arrived(self, point: str) -> bool:
        """Whether every rank but 0 has called `arrive`."""
        return self.store.check([f"{point}/{rank}" for rank in range(1, self.cluster.world_size)])

    def wait_for(self, condition: Callable[[], Any], seconds: float = math.inf) -> Any:
        """Polls, since a store's own wait runs no signal handler. Returns the condition's last value."""
        deadline = time.monotonic() + seconds
        while not (value := condition()) and time.monotonic() < deadline:
            time.sleep(0.02)
        return value

    def report_failure(self, error: BaseException) -> None:
        """Tells the other ranks of the error that is being handled, unless one of them has failed first."""
        rank = self.cluster.rank
        failure = f"Rank {rank} failed: {explain(error)}", f"On rank {rank}:\n{trace()}"
        with contextlib.suppress(dist.DistError):  # the store may have gone with rank 0
            self.store.compare_set("failure", "", json.dumps(failure))

    def failure(self) -> tuple[str, str] | None:
        """The first error that a rank has reported and its traceback, or else how a rank's process has ended."""
        death = self.dead_process()
        if self.has("failure"):
            return tuple(json.loads(self.store.get("failure")))
        return (death, "") if death else None

    def lost_rank(self, symptom: object = "") -> LostRank:
        """The error for a rank that another has left. `symptom` is shown if that one's cause is not known."""
        failure = None
        with contextlib.suppress(dist.DistError):
            failure = self.wait_for(self.failure, 2)
        cause, remote_trace = failure or (f"Another rank has died or cannot be reached. {symptom}", "")
        error = LostRank(f"{cause}\nAll ranks have stopped, and the last checkpoint is whole.")
        error.add_note(remote_trace)
        return error


@functools.cache
def _rendezvous(cluster: ClusterEnvironment) -> dist.Store:
    by_agent = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    local = cluster.single_node and not by_agent
    host, port = LOOPBACK if local else cluster.master_addr, cluster.master_port
    url = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
    try:
        if local and cluster.rank == 0:
            # torch's server would listen on every interface. It shares one that this process already has on the port.
            listener = socket.create_server((host, port)).detach()
            options: dict[str, Any] = {"wait_for_workers": False, "multi_tenant": True, "master_listen_fd": listener}
            _server = dist.TCPStore(host, port, is_master=True, **options)
        return next(dist.rendezvous(url, cluster.rank, cluster.world_size, timeout=timedelta(minutes=10)))[0]
    except (OSError, RuntimeError) as error:
        raise RunError(
            f"Rank {cluster.rank} cannot meet the others at {host}:{port} ({str(error).splitlines()[0]}). "
            "Set MASTER_ADDR and MASTER_PORT alike for every rank."
        ) from error
