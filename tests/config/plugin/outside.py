"""A package that adds one option to each group, through public names alone."""

import contextlib
import math
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np

from mlrun import nn, plugins


@dataclass(frozen=True, kw_only=True)
class Nice(plugins.Launcher):
    name = "nice"
    level: int = 1

    def submit(self, jobs, parallel):
        for job in jobs:
            with job.log.open("ab") as log:
                log.write(f"nice level {self.level}\n".encode())
                log.flush()
                command = ["nice", f"-n{self.level}", *job.command]
                yield str(subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True).pid)


@dataclass(frozen=True, kw_only=True)
class Steps(plugins.Tracker):
    name = "steps"
    file: str = "steps.txt"

    @contextlib.contextmanager
    def open(self, folder, config, history):
        with (folder / self.file).open("w", buffering=1) as file:

            def send(record):
                print(record["step"], record["split"], file=file)

            for record in history:
                send(record)
            yield send


@dataclass(frozen=True, kw_only=True)
class Linear(plugins.ModelSettings):
    name = "linear"
    bias: bool = True

    def build(self, input_shape, num_outputs):
        return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(input_shape), num_outputs, bias=self.bias))


@dataclass(frozen=True, kw_only=True)
class Signs(plugins.DataSettings):
    name = "signs"
    rows: Annotated[int, plugins.Range(at_least=10)] = 100

    def load(self, request):
        x = np.random.default_rng(0).normal(size=(self.rows, 2))
        splits = {"train": plugins.ArraySplit({"x": x, "y": (x[:, 0] > 0).astype(int)}, request.dtype)}
        return plugins.Dataset(self.hold_out(splits, stratify=True), "classification", ("minus", "plus"))


@dataclass(frozen=True, kw_only=True)
class Descent(plugins.Rule):
    name = "descent"
    slots = ()

    def scalars(self, step):
        return {}

    def apply(self, weight, grad, slots, hyper):
        return weight - grad * hyper["lr"], {}


@dataclass(frozen=True, kw_only=True)
class Inverse(plugins.Schedule):
    name = "inverse"

    def rate(self, tick, lr, horizon):
        return lr / (1 + tick)


@dataclass(frozen=True, kw_only=True)
class Announced(plugins.NumpyEngine):
    name = "announced"

    def open(self, program, state):
        Path("opened").touch()
        return super().open(program, state)
