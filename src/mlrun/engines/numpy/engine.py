"""The `engine: numpy` section."""

import contextlib
import dataclasses
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import threadpoolctl

from mlrun.autograd.primitives.cores import using_cores
from mlrun.engines.numpy.session import NumpySession
from mlrun.graph import Graph, Program, State
from mlrun.training.allocator import keep_freed_memory
from mlrun.training.engine import Engine, Session
from mlrun.training.machine import count_cores

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class NumpyEngine(Engine):
    name = "numpy"
    trace: bool = True

    @property
    def traces(self) -> bool:
        return self.trace

    @property
    def stack_bytes(self) -> int:
        return 2**23

    def resolved(self) -> Self:
        pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
        if pools:
            return dataclasses.replace(self, threads=self.threads or min(pools))
        # threadpoolctl cannot see or limit Apple's Accelerate, which reads its limit once, from the environment.
        limit = os.environ.get("VECLIB_MAXIMUM_THREADS", "")
        threads = int(limit) if limit.isdecimal() and int(limit) else count_cores()
        if sys.platform == "darwin" and self.threads and self.threads < threads:
            log.warning("engine.threads does not reach Accelerate. Export VECLIB_MAXIMUM_THREADS=%d.", self.threads)
        return dataclasses.replace(self, threads=self.threads or threads)

    def check(self, program: Program) -> None:
        """It runs every Program."""

    @contextlib.contextmanager
    def open(self, program: Program, state: State) -> Iterator[Session]:
        with self.running(program.train.values()):
            yield NumpySession(program, state)

    @contextlib.contextmanager
    def running(self, graphs: Iterable[Graph]) -> Iterator[None]:
        """Sets up the threads and the allocator for these training Graphs."""
        keep_freed_memory()
        # The update notices values that are not finite, and says so better than NumPy's warnings.
        with using_cores(self.threads, graphs), np.errstate(all="ignore"):
            yield
