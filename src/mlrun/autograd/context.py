"""What surrounds an operation: whether gradients are kept, the float type, and the trace in progress.

These are context variables, so threads and async tasks do not disturb one another.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

import numpy as np

if TYPE_CHECKING:
    from mlrun.autograd.tracing import Tracer

T = TypeVar("T")

GRAD_ENABLED = ContextVar("grad_enabled", default=True)
FLOAT: ContextVar[np.dtype] = ContextVar("float", default=np.dtype(np.float32))  # noqa: B039 - a dtype is immutable
TRACER: "ContextVar[Tracer | None]" = ContextVar("tracer", default=None)
MODULE_PATH = ContextVar("module_path", default="")


@contextlib.contextmanager
def setting(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def no_grad() -> Iterator[None]:
    """Within this block or decorated function, results do not remember how they were made."""
    with setting(GRAD_ENABLED, False):
        yield
