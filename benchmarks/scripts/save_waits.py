"""Trains with mlrun, and prints the seconds that training waited for each save after the first, which is at step 0.

A wait is the time to collect the State and to hand it over, and then for the next update to get the optimizer's state
back from the thread that writes it.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import mlrun
from mlrun.engines.torch.model_state import ModelState
from mlrun.engines.torch.optimizer import Optimizer
from mlrun.training.loop import Loop

waits: list[float] = []
checkpoint, step = ModelState.checkpoint, Optimizer.step


def timed(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*arguments: Any) -> Any:
        start = time.perf_counter()
        result = function(*arguments)
        if waits:
            waits[-1] += time.perf_counter() - start
        return result

    return call


def new_checkpoint(model: ModelState) -> Any:
    waits.append(0.0)
    return timed(checkpoint)(model)


def step_when_free(optimizer: Optimizer, *arguments: Any) -> Any:
    timed(optimizer.lock.acquire)()
    optimizer.lock.release()
    return step(optimizer, *arguments)


ModelState.checkpoint, Optimizer.step, Loop.save = new_checkpoint, step_when_free, timed(Loop.save)
mlrun.train(None, sys.argv[1:])
print(json.dumps(waits[:-1]))  # no update follows the last
