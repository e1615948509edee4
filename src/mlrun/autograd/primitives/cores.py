"""Threads for the kernels that work through a batch in chunks. NumPy lets go of the GIL inside each call."""

import contextlib
import contextvars
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import threadpoolctl

from mlrun.graph import Graph

Chunk = TypeVar("Chunk")
Result = TypeVar("Result")

# The process that the helpers live in, since a fork leaves them behind; how many they are; and their executor.
_HELPERS: contextvars.ContextVar[tuple[int, int, Any]] = contextvars.ContextVar("helpers", default=(0, 0, None))


@contextlib.contextmanager
def using_cores(threads: int | None, graphs: Iterable[Graph]) -> Iterator[None]:
    """Gives the threads to `spread` if convolutions are most of the work, and else to BLAS.

    Never to both: BLAS's threads spin between products, and would take the cores from the others.
    """
    if not threads or threads == 1 or not _mostly_convolutions(graphs):
        with threadpoolctl.threadpool_limits(threads, "blas"):
            yield
        return
    from concurrent.futures import ThreadPoolExecutor

    with threadpoolctl.threadpool_limits(1, "blas"), ThreadPoolExecutor(threads - 1, "mlrun-kernel") as executor:
        token = _HELPERS.set((os.getpid(), threads - 1, executor))
        try:
            yield
        finally:
            _HELPERS.reset(token)


def spread(work: Callable[[Chunk], Result], chunks: Sequence[Chunk]) -> list[Result]:
    """`work` of each chunk, in order. A chunk goes to whichever thread is free, which changes no number."""
    process, helpers, executor = _HELPERS.get()
    if len(chunks) < 2 or process != os.getpid():
        return [work(chunk) for chunk in chunks]
    results: list[Any] = [None] * len(chunks)
    waiting = iter(range(len(chunks)))

    def drain() -> None:
        for index in waiting:
            results[index] = work(chunks[index])

    # The context carries np.errstate.
    futures = [executor.submit(contextvars.copy_context().run, drain) for _ in range(min(helpers, len(chunks) - 1))]
    drain()
    for future in futures:
        if not future.cancel():  # on a busy machine a helper may not even have begun
            future.result()
    return results


def _mostly_convolutions(graphs: Iterable[Graph]) -> bool:
    """By multiplications. Those of a convolution count double, for the copying and pooling around them."""
    products = (product for graph in graphs for product in graph.products())
    return sum(node.size * depth * (2 if node.op == "conv2d" else -1) for node, depth in products) > 0
