"""The `engine: numpy` section."""

import contextlib
import dataclasses
import importlib.util
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import threadpoolctl

from mlrun.autograd.primitives.cores import using_cores
from mlrun.engines.numpy.payoff import compiling_pays
from mlrun.engines.numpy.session import NumpySession
from mlrun.graph import Graph, Program, State
from mlrun.settings import SettingError
from mlrun.training.allocator import keep_freed_memory
from mlrun.training.engine import Engine, Session
from mlrun.training.machine import count_cores

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class NumpyEngine(Engine):
    name = "numpy"
    stack_bytes = 2**23
    trace: bool = True
    """With false, the model runs as plain Python, so it may branch on its values. As in torch, a step then leaves alone
    a parameter that it does not reach."""
    compile: bool | None = None
    """Runs steps as native code. Unset, a new run decides by whether that pays, and records its choice; a run that was
    stored without this key is not compiled. See docs/compiler.md."""

    def __post_init__(self) -> None:
        if self.compile and not self.trace:
            raise SettingError("compile", "needs a traced model. With engine.trace=false, set engine.compile=false.")

    @property
    def traces(self) -> bool:
        return self.trace

    @property
    def compiled(self) -> bool:
        return bool(self.compile)

    def resolved(self) -> Self:
        if self.threads and sys.platform != "darwin":
            return self
        pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
        if pools:
            return dataclasses.replace(self, threads=self.threads or min(pools))
        # threadpoolctl cannot see or limit Apple's Accelerate, which reads its limit once, from the environment.
        limit = os.environ.get("VECLIB_MAXIMUM_THREADS", "")
        threads = int(limit) if limit.isdecimal() and int(limit) else count_cores()
        if sys.platform == "darwin" and self.threads and self.threads < threads:
            log.warning("engine.threads does not reach Accelerate. Export VECLIB_MAXIMUM_THREADS=%d.", self.threads)
        return dataclasses.replace(self, threads=self.threads or threads)

    def resuming(self, stored: Self) -> Self:
        engine = super().resuming(stored)
        return dataclasses.replace(engine, compile=stored.compile) if self.compile is None and self.trace else engine

    def decided(self, program: Program | None, steps: int, microbatches: int) -> Self:
        """With `compile` filled in, for this many steps of this many microbatches."""
        if self.compile is not None:
            return self
        pays = program is not None and compiling_pays(program, steps, microbatches) and not _obstacle(program)
        return dataclasses.replace(self, compile=pays)

    def check(self, program: Program) -> None:
        """Without the compiler, it runs every Program."""
        if self.compile and (obstacle := _obstacle(program)):
            raise SettingError("engine.compile", f"is true, but {obstacle}. Set it to false.")

    @contextlib.contextmanager
    def open(self, program: Program, state: State) -> Iterator[Session]:
        if not self.compile:
            with self.running(program.train.values()):
                yield NumpySession(program, state)
            return
        from mlrun.engines.numpy.compiled import CompiledSession

        keep_freed_memory()
        session = CompiledSession(program, state, self.threads or 1)
        with contextlib.closing(session), np.errstate(all="ignore"):
            yield session

    @contextlib.contextmanager
    def running(self, graphs: Iterable[Graph]) -> Iterator[None]:
        """Sets up the threads and the allocator for these training Graphs."""
        keep_freed_memory()
        # The update notices values that are not finite, and says so better than NumPy's warnings.
        with using_cores(self.threads, graphs), np.errstate(all="ignore"):
            yield

    def __str__(self) -> str:
        return f"{super().__str__()}, compiled" if self.compile else super().__str__()


def _obstacle(program: Program) -> str | None:
    from mlrun.compiler.lowering import uncovered

    if not importlib.util.find_spec("llvmlite"):
        return "the compiler needs llvmlite, which is not installed"
    found = uncovered(program)
    return found and f"the compiler does not cover {found}"
