"""The `engine: popxl` section."""

import contextlib
import dataclasses
import math
import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
import threadpoolctl

from mlrun.engines.popxl.limits import check_program
from mlrun.engines.popxl.memory import require_fit
from mlrun.engines.popxl.precision import mixed
from mlrun.engines.popxl.process import Launch, WorkerError, running_worker
from mlrun.engines.popxl.rounds import Layout
from mlrun.engines.popxl.session import PopxlSession
from mlrun.errors import InputError
from mlrun.graph import Program, State
from mlrun.settings import FilePath, Range, SettingError
from mlrun.training.engine import Engine
from mlrun.wording import plural

Replicas = Annotated[int, Range(at_least=1, at_most=256)]


@dataclass(frozen=True, kw_only=True)
class PopxlEngine(Engine):
    name = "popxl"
    has_float64 = False
    hints: ClassVar = {"devices": "Use engine.replicas.", "device_iterations": "Use engine.steps_per_call."}

    device: Literal["ipu_hw", "ipu_model", "cpu", "sim"] = "ipu_hw"
    """Real IPUs, the SDK's `ipu_model` or `cpu`, or mlrun's simulator, `sim`. `cpu` takes one replica and no
    `remote`."""
    python: FilePath | None = None
    """The worker's interpreter. The SDK needs Python 3.8 with NumPy 1.x; mlrun need not be installed there. By default
    it is `python3.8` from `PATH`, or mlrun's own for `sim`."""
    sdk: FilePath | None = None
    """The SDK's folder, which holds `enable`. Leave it out if your shell has already sourced that script."""
    replicas: Replicas = 1
    """IPUs that share each batch. On hardware, a power of two."""
    group_size: Replicas | None = None
    """Replicas in a group; by default `replicas / group_stride`. This times `group_stride` must divide `replicas`."""
    group_stride: Replicas = 1
    """The distance between a group's members."""
    shard: bool = False
    """Divides the weights, the optimizer's state and the gradient sums among a group's replicas while training."""
    remote: bool = False
    """Keeps those in remote buffers (streaming memory) between uses, with or without `shard`."""
    precision: Literal["16-mixed"] | None = None
    """Runs matrix products and convolutions in float16."""
    steps_per_call: Annotated[int, Range(at_least=1, at_most=4096)] = 8
    """Rounds in one call from the host. In a round, each replica takes one microbatch."""
    timeout_s: Annotated[float, Range(above=0, at_most=10**6)] = 3600.0
    """How long to wait for one answer from the worker, which includes compiling and waiting for free IPUs."""

    def __post_init__(self) -> None:
        replicas, size, stride = self.replicas, self.layout.group_size, self.group_stride
        if replicas % stride:
            raise SettingError("group_stride", f"is {stride}, which does not divide engine.replicas ({replicas}).")
        if replicas % (size * stride):
            raise SettingError(
                "group_size",
                f"is {size}, and such groups at stride {stride} do not tile {replicas} replicas. "
                "group_size times group_stride must divide engine.replicas.",
            )
        if size == 1 and stride > 1:
            raise SettingError("group_stride", f"is {stride}, which leaves one replica in each group. Lower it.")
        if self.shard and size == 1:
            key = "replicas" if replicas == 1 else "group_size"
            raise SettingError("shard", f"needs several replicas to share the state. Raise engine.{key}.")
        if self.device == "cpu" and (replicas > 1 or self.remote):
            raise SettingError("device", "is cpu, which has one IPU and no remote buffers. Use ipu_model or ipu_hw.")
        if self.device == "ipu_hw" and replicas & (replicas - 1):
            raise SettingError("replicas", f"is {replicas}, but IPUs are attached in powers of two.")
        if self.simulated and self.sdk:
            raise SettingError("sdk", "is not used by the simulator. Set it to null, or choose another engine.device.")

    @property
    def simulated(self) -> bool:
        return self.device == "sim"

    @property
    def layout(self) -> Layout:
        size = self.group_size or self.replicas // self.group_stride
        return Layout(self.replicas, size, self.group_stride, self.shard, self.remote)

    def resolved(self) -> Self:
        return dataclasses.replace(self, threads=self.threads or 1)

    def microbatch_size(self, batch_size: int, asked: int | None) -> int:
        size = asked or math.ceil(batch_size / self.replicas)
        parts = math.ceil(batch_size / size)
        if parts < self.replicas:
            share = batch_size // self.replicas
            fix = f"set trainer.microbatch_size={share}" if share else "raise trainer.batch_size"
            raise InputError(
                f"engine.replicas is {self.replicas}, but a batch of {batch_size} in microbatches of {size} has work "
                f"for only {parts}. Use fewer replicas, or {fix}."
            )
        return size

    def check(self, program: Program) -> None:
        check_program(program)
        if program.carried and self.replicas > 1:
            raise InputError(
                f"The model writes the buffer {program.carried[0].removeprefix('model/')}, which passes from each "
                "microbatch to the next, so replicas cannot share a batch. Set engine.replicas=1."
            )
        if self.device != "cpu":
            train = {rows: mixed(graph) for rows, graph in program.train.items()} if self.precision else program.train
            require_fit(dataclasses.replace(program, train=train), self.layout)
        if self.python and not shutil.which(self.python):
            raise InputError(f"engine.python: {self.python} is not a program. Give the path of a Python interpreter.")
        if self.sdk and not os.path.isfile(os.path.join(self.sdk, "enable")):
            raise InputError(f"engine.sdk: {self.sdk} has no `enable` script. Give the folder of an unpacked SDK.")
        if self.python or not self.simulated:
            self._try_interpreter()

    @contextlib.contextmanager
    def open(self, program: Program, state: State) -> Iterator[PopxlSession]:
        # The limit is for what the host computes, such as a stochastic program's episodes.
        limit = threadpoolctl.threadpool_limits(self.threads, "blas")
        with limit, np.errstate(all="ignore"), running_worker(self._launch) as worker:
            yield PopxlSession(
                worker,
                program,
                state,
                layout=self.layout,
                device=self.device,
                half=bool(self.precision),
                steps_per_call=self.steps_per_call,
            )

    def __str__(self) -> str:
        count, size = self.replicas, self.layout.group_size
        where = plural(count, "simulated IPU") if self.simulated else f"{plural(count, 'replica')} of {self.device}"
        stride = f" at stride {self.group_stride}" if self.group_stride > 1 else ""
        groups = f" in groups of {size}{stride}" if size < count else ""
        extras = [self.shard and "sharded", self.remote and "remote state", self.precision]
        return ", ".join([f"popxl on {where}{groups}", *(each for each in extras if isinstance(each, str))])

    @property
    def _launch(self) -> Launch:
        found = None if self.simulated else shutil.which("python3.8")
        return Launch(self.python or found or sys.executable, self.sdk, self.device, self.threads or 1, self.timeout_s)

    def _try_interpreter(self) -> None:
        launch = self._launch
        try:
            with running_worker(launch):
                pass
        except WorkerError as error:
            if self.simulated:
                raise InputError(
                    f"engine.python: the simulator needs Python 3.8 or later with NumPy, and cannot start under "
                    f"{launch.python}: {error.cause}"
                ) from error
            raise InputError(
                f"engine.device={self.device} needs Graphcore's Poplar SDK, and {launch.python} cannot load it: "
                f"{error.cause}\n"
                "  With an SDK: set engine.sdk to its folder, and engine.python to a Python 3.8 with NumPy 1.x.\n"
                "  Without one: set engine.device=sim to run on mlrun's simulator."
            ) from error
