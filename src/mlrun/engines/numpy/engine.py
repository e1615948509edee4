"""The `engine: numpy` section."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import threadpoolctl

from mlrun.autograd.primitives.cores import using_cores
from mlrun.engines.numpy.handle import NumpyHandle
from mlrun.errors import InputError
from mlrun.graph import Program, State
from mlrun.training.allocator import keep_freed_memory
from mlrun.training.engine import Engine, Handle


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
        return dataclasses.replace(self, threads=self.threads or min(pools, default=1))

    def check(self, program: Program) -> None:
        if program.tier != "portable":
            raise InputError("The NumPy engine runs only an mlrun.nn.Module. For this model, use engine=torch.")

    @contextlib.contextmanager
    def open(self, program: Program, state: State) -> Iterator[Handle]:
        keep_freed_memory()
        # The update notices values that are not finite, and says so better than NumPy's warnings.
        with using_cores(self.threads, program.train.values()), np.errstate(all="ignore"):
            yield NumpyHandle(program, state)
