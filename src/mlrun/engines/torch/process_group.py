"""torch's default process group for the length of a fit, and leaving it within seconds when a rank fails."""

import contextlib
import itertools
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.distributed_c10d import _abort_process_group, _world

from mlrun.engines.torch.cluster import ClusterEnvironment
from mlrun.engines.torch.rank_store import RankStore
from mlrun.engines.torch.ranks import RANKS, Ranks

# What gloo and NCCL say when the other end has gone. Neither has an exception class for it.
_DISCONNECTED = re.compile("by peer|Broken pipe|remote process exited")
_UNUSED_TAG = 2**30  # no rank sends a message with this tag, or with the next few


@contextlib.contextmanager
def process_group(store: RankStore, accelerator: str) -> Iterator[Ranks]:
    """It is the default group, so that collectives in the user's code work too."""
    cluster, on_cuda = store.cluster, accelerator == "cuda"
    ranks = Ranks(cluster.rank, cluster.world_size, cluster.local_rank)
    with contextlib.ExitStack() as stack:
        stack.callback(RANKS.reset, RANKS.set(ranks))
        stack.callback(setattr, sys, "excepthook", sys.excepthook)  # which torch replaces
        stack.enter_context(_on_interface(cluster))
        backend = "cpu:gloo,cuda:nccl" if on_cuda else "gloo"
        dist.init_process_group(backend, store=store.store, rank=ranks.rank, world_size=ranks.size)
        watchdog = Watchdog(dist.new_group(backend="gloo"), _abort_groups) if on_cuda else None
        try:
            yield ranks
        except BaseException as error:
            lost = isinstance(error, RuntimeError) and bool(_DISCONNECTED.search(str(error)))
            lost |= bool(watchdog and watchdog.aborted)
            if not lost:
                store.report_failure(error)
            if watchdog:
                watchdog.stop(failed=True)
            _abort_groups()
            if lost:
                raise store.lost_rank(error) from error
            raise
        if watchdog:
            watchdog.stop(failed=False)
        dist.destroy_process_group()


def _abort_groups() -> None:
    """Fails every collective that waits for this rank, in any group, though this process may live on.

    On NCCL, `destroy_process_group` would wait for the other ranks. Gloo ignores an abort, and keeps its sockets open
    while a device mesh or a traceback holds the group. It does close them when a receive times out.
    """
    interfaces = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")  # each has its own sockets, picked by the tag
    for group in list(_world.pg_map):
        for peer, interface in itertools.product({*range(group.size())} - {group.rank()}, range(len(interfaces))):
            with contextlib.suppress(RuntimeError):
                group.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG + interface).wait(
                    timedelta(milliseconds=1)
                )
    if dist.is_initialized():  # unless the Watchdog has been here
        _abort_process_group()


class Watchdog:
    """Calls `abort` once any rank has failed or died.

    NCCL would wait for that rank until its timeout, whereas gloo sees a closed socket at once. So a thread on each rank
    sends its status to all the others twice a second, through a gloo `group` that nothing else uses.
    """

    _RUNNING, _FINISHED, _FAILED = range(3)

    def __init__(self, group: dist.ProcessGroup, abort: Callable[[], None]) -> None:
        self.aborted = False
        self._status, self._stopping = self._RUNNING, threading.Event()
        self._thread = threading.Thread(target=self._watch, args=(group, abort), name="watchdog", daemon=True)
        self._thread.start()

    def stop(self, failed: bool) -> None:
        self._status = self._FAILED if failed else self._FINISHED
        self._stopping.set()
        self._thread.join(5)

    def _watch(self, group: dist.ProcessGroup, abort: Callable[[], None]) -> None:
        statuses = torch.full([group.size()], self._RUNNING)
        try:
            while statuses.max() == self._RUNNING:
                self._stopping.wait(0.5)
                group.alltoall_base(statuses, torch.full_like(statuses, self._status), [], []).wait()
        except RuntimeError:
            statuses.fill_(self._FAILED)
        if statuses.max() == self._FAILED and not self._stopping.is_set():
            self.aborted = True
            abort()


@contextlib.contextmanager
def _on_interface(cluster: ClusterEnvironment) -> Iterator[None]:
    """Keeps one machine's traffic on loopback. Across nodes, the user's own choice of interface stands."""
    names = ["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"] if cluster.single_node else ["GLOO_SOCKET_IFNAME"]
    before = {name: os.environ[name] for name in names if name in os.environ}
    if (cluster.single_node or not before) and (interface := cluster.network_interface()):
        os.environ.update(dict.fromkeys(names, interface))
    try:
        yield
    finally:
        for name in names:
            os.environ.pop(name, None)
        os.environ.update(before)
