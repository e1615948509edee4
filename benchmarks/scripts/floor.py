"""The floor: only the matrix products of a task, in NumPy, on arrays that are already in place.

A convolution counts as the product of its windows with its filters, an image at a time, which keeps it in the cache.
One thread does its equal share of the steps, as if the others did theirs at no cost to it.
"""

import json
import time
from collections.abc import Iterator
from itertools import pairwise

import numpy as np
from tasks import TASKS, Task, parse_arguments
from threadpoolctl import threadpool_limits


def layers(task: Task) -> Iterator[tuple[int, int, int, int]]:
    """For each: how many products a batch takes, and their rows, inputs and outputs."""
    depth, side = 1, task.side
    for channels in task.channels:
        yield task.batch_size, side**2, 9 * depth, channels
        depth, side = channels, side // 2
    widths = [depth * side**2, *[task.hidden] * bool(task.hidden), 10]
    for inputs, outputs in pairwise(widths):
        yield 1, task.batch_size, inputs, outputs


def run(options) -> dict:
    task, forward, backward = TASKS[options.task], [], []
    for index, (count, rows, inputs, outputs) in enumerate(layers(task)):
        x, w, y = (np.ones(shape, "float32") for shape in ((rows, inputs), (inputs, outputs), (rows, outputs)))
        forward += [(x, w, y.copy())] * count
        backward += [(x.T, y, w.copy())] * count
        backward += [(y, w.T.copy(), x.copy())] * count * bool(index)  # nobody needs the gradient of the data
    steps, scored = (
        -(-len(np.load(f"{options.data}/{task.data}_{split}_y.npy")) // task.batch_size) for split in ("train", "val")
    )
    epoch, ends = (forward + backward) * (steps // options.threads) + forward * (scored // options.threads), []
    with threadpool_limits(1, "blas"):
        for _ in range(options.epochs * options.trials):
            for left, right, out in epoch:
                np.matmul(left, right, out)
            ends.append(time.perf_counter())
    return {"ends": ends, "accuracy": None}


if __name__ == "__main__":
    print(json.dumps(run(parse_arguments())))
