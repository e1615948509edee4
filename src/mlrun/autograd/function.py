"""A user's own op, with its own derivative."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlrun.autograd.context import FLOAT
from mlrun.autograd.primitives import Primitive
from mlrun.autograd.tensor import Tensor, apply, as_tensor


class FunctionContext:
    """Carries what `forward` saves to `backward`. Any attribute may be set on it."""

    saved_tensors: tuple[Any, ...] = ()

    def save_for_backward(self, *values: Any) -> None:
        self.saved_tensors = values


class Function:
    """Subclass with static `forward(ctx, *arrays)` and `backward(ctx, grad)`, and call `.apply(...)`.

    Both work on NumPy arrays, so only the NumPy engine can run the op. `backward` returns one gradient for each
    argument of `forward`, with None for those that have none.
    """

    @staticmethod
    def forward(ctx: Any, *arrays: Any) -> Any:
        raise NotImplementedError("a Function must define forward(ctx, *arrays)")

    @staticmethod
    def backward(ctx: Any, grad: np.ndarray) -> Any:
        raise NotImplementedError("a Function must define backward(ctx, grad)")

    @classmethod
    def apply(cls, *arguments: Any) -> Tensor:
        places = [place for place, each in enumerate(arguments) if isinstance(each, Tensor | np.ndarray)]
        others = {place: each for place, each in enumerate(arguments) if place not in places}
        total = len(arguments)
        # A float64 array or constant in the user's code must not widen the rest of a float32 model.
        tensors = [each for each in arguments if isinstance(each, Tensor)] or [arguments[place] for place in places]
        floats = [each.dtype for each in tensors if each.dtype.kind == "f"]
        dtype = np.result_type(*floats) if floats else FLOAT.get()

        def forward(*arrays: np.ndarray, **_: Any) -> tuple[np.ndarray, FunctionContext]:
            ctx = FunctionContext()
            given = others | dict(zip(places, map(_read_only, arrays), strict=True))
            out = cls.forward(ctx, *(given[place] for place in range(total)))
            if not isinstance(out, np.ndarray | np.generic | float):
                raise TypeError(f"{cls.__name__}.forward must return one NumPy array, not {type(out).__name__}")
            out = np.asarray(out)
            return out.astype(dtype, copy=False) if out.dtype.kind == "f" else out, ctx

        def backward(grad: np.ndarray, needs: Sequence[bool], ctx: Any, *arrays: np.ndarray, **_: Any) -> list[Any]:
            returned = cls.backward(ctx, _read_only(grad))
            grads = list(returned) if isinstance(returned, tuple | list) else [returned]
            if len(grads) == total:
                grads = [grads[place] for place in places]
            elif len(grads) != len(places):
                raise ValueError(f"{cls.__name__}.backward returned {len(grads)} gradients for {total} arguments")
            return [_checked(cls, each, array) for each, array in zip(grads, arrays, strict=True)]

        # Part of the node, so that tracing twice notices a setting that is drawn at random.
        settings = repr([each for each in others.values() if _is_plain(each)])
        backward.__wrapped__ = cls.backward  # type: ignore[attr-defined]  # for gradcheck to point at
        primitive = Primitive("custom", forward, backward, saves=True)
        return apply(
            primitive, *(as_tensor(arguments[place]) for place in places), name=cls.__name__, settings=settings
        )


def _is_plain(value: Any) -> bool:
    """Whether the repr shows the value, and not an address that differs from one trace to the next."""
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, int | float | str | np.generic)


def _read_only(array: np.ndarray) -> np.ndarray:
    """Other ops still need these values, so writing to them must fail."""
    view = np.asarray(array).view()
    view.flags.writeable = False
    return view


def _checked(function: type, grad: Any, argument: np.ndarray) -> np.ndarray | None:
    if grad is None or argument.dtype.kind != "f":
        return None
    grad = np.asarray(grad, argument.dtype)
    sizes = zip(reversed(argument.shape), reversed(grad.shape), strict=False)
    if grad.ndim < argument.ndim or any(size not in (1, wide) for size, wide in sizes):
        raise ValueError(
            f"{function.__name__}.backward returned a gradient of shape {grad.shape} "
            f"for an argument of shape {argument.shape}"
        )
    return grad
