"""How the ranks of a run find each other: through a file on one machine, or through rank 0's address."""

import contextlib
import functools
import itertools
import os
import pickle
import socket
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from mlrun.engines.torch.launchers import Place
from mlrun.engines.torch.ranks import RANKS, Ranks
from mlrun.errors import RunError

_CONNECT_SECONDS = 600
_MEETINGS = itertools.count()  # a job may train several runs, one after another


class Meeting:
    """A notice board that all ranks share, from before they can train together until after."""

    def __init__(self, place: Place, store: dist.Store) -> None:
        self.place, self._store = place, store
        self.check_processes: Callable[[], str | None] = lambda: None
        self.ranks = Ranks(place.rank, place.size, place.local_rank, self._cause_of_loss)

    @classmethod
    def through_file(cls, folder: Path, rank: int, size: int) -> "Meeting":
        return cls(Place(rank, size, rank), dist.FileStore(str(folder / "store"), -1))

    @classmethod
    def through_network(cls, place: Place) -> "Meeting":
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return cls(place, dist.PrefixStore(f"mlrun/{attempt}/{next(_MEETINGS)}", _connect(place)))

    def post(self, key: str, value: Any = None) -> None:
        with self.ranks.talking():
            self._store.set(key, pickle.dumps(value))  # type: ignore[arg-type]

    def has(self, *keys: str) -> bool:
        with self.ranks.talking():
            return self._store.check(list(keys))

    def read(self, key: str) -> Any:
        with self.ranks.talking():
            return pickle.loads(self._store.get(key))

    def wait(self, condition: Callable[[], object], seconds: float = float("inf")) -> bool:
        deadline = time.monotonic() + seconds
        while not condition():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
        return True

    def from_followers(self, key: str) -> list[str]:
        return [f"{key}/{rank}" for rank in range(1, self.place.size)]

    def trouble(self) -> tuple[str, str] | None:
        """The error and traceback that a follower has reported, or else what its exit says."""
        ended = self.check_processes()
        for rank, key in enumerate(self.from_followers("error"), 1):
            if self._store.check([key]):
                cause, remote = pickle.loads(self._store.get(key))
                return f"Rank {rank} failed: {cause}", f"On rank {rank}:\n{remote}"
        return (ended, "") if ended else None

    @contextlib.contextmanager
    def alone(self) -> Iterator[None]:
        """On this rank's own device, before the ranks can talk."""
        token = RANKS.set(Ranks(local_rank=self.place.local_rank))
        try:
            yield
        finally:
            RANKS.reset(token)

    @contextlib.contextmanager
    def in_group(self, accelerator: str) -> Iterator[Ranks]:
        """Torch's default process group, so that collectives in the user's code work too."""
        backend, place = "cpu:gloo,cuda:nccl" if accelerator == "cuda" else "gloo", self.place
        hook, token = sys.excepthook, RANKS.set(self.ranks)
        try:
            with _on_loopback() if place.on_loopback else contextlib.nullcontext():
                with self.ranks.talking():
                    store = dist.PrefixStore("group", self._store)
                    dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.size)
                try:
                    yield self.ranks
                finally:
                    dist.destroy_process_group()
        finally:
            RANKS.reset(token)
            sys.excepthook = hook

    def _cause_of_loss(self) -> tuple[str, str] | None:
        with contextlib.suppress(RuntimeError):  # the store may have gone with rank 0
            self.wait(self.trouble, 2)
            return self.trouble()
        return None


@functools.cache
def _connect(place: Place) -> dist.Store:
    hosts = place.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    options: dict[str, Any] = {"timeout": timedelta(seconds=_CONNECT_SECONDS), "wait_for_workers": False}
    try:
        if hosts and place.on_loopback:  # left to itself, the store listens on every interface
            family = socket.AF_INET6 if ":" in place.address else socket.AF_INET
            options["master_listen_fd"] = socket.create_server((place.address, place.port), family=family).detach()
        return dist.TCPStore(place.address, place.port, place.size, hosts, **options)
    except (OSError, RuntimeError) as error:
        raise RunError(
            f"Rank {place.rank} cannot {'listen' if hosts else 'reach rank 0'} at {place.address}:{place.port} "
            f"({str(error).splitlines()[0]}). Set MASTER_ADDR and MASTER_PORT alike for every rank."
        ) from error


@contextlib.contextmanager
def _on_loopback() -> Iterator[None]:
    names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    before = {name: os.environ[name] for name in names if name in os.environ}
    os.environ.update(dict.fromkeys(names, "lo0" if sys.platform == "darwin" else "lo"))
    try:
        yield
    finally:
        for name in names:
            del os.environ[name]
        os.environ.update(before)
