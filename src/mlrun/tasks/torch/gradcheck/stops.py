"""Where a torch model stops a gradient on purpose. What passes there is held constant, so that it is no fault."""

import traceback
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from mlrun.errors import is_users_file


class Stops(TorchFunctionMode):
    """Keeps what one pass gets from `detach`, under `no_grad` and for padding, and gives it back in later ones."""

    def __init__(self) -> None:
        super().__init__()
        self.places: list[str] = []
        self._held: list[Tensor] = []
        self._replaying: Iterator[Tensor] | None = None

    def recording(self) -> "Stops":
        self.places, self._held, self._replaying = [], [], None
        return self

    def replaying(self) -> "Stops":
        self._replaying = iter(self._held)
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        out = func(*args, **kwargs)
        if not torch.is_grad_enabled():
            return self._without_grad(out, (args, kwargs))
        if func in (Tensor.detach, torch.detach) and args[0].requires_grad:
            return self._hold(out)
        if func is functional.embedding and kwargs.get("padding_idx") is not None and out.requires_grad:
            padding = args[0] == kwargs["padding_idx"] % len(args[1])
            return torch.where(padding[..., None], self._hold(out.detach(), named=False), out)
        return out

    def _without_grad(self, out: Any, given: Any) -> Any:
        # A Function's forward also runs without gradients, and stops none. Only there are both kinds off.
        in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
        if not in_function and any(isinstance(each, Tensor) and each.requires_grad for each in tree_leaves(given)):
            for each in out if isinstance(out, tuple) else [out]:
                # A view still requires a gradient, and is held where it is used.
                computed = isinstance(each, Tensor) and each.is_floating_point() and not each.requires_grad
                if computed and not any(_overlap(each, source) for source in tree_leaves(given)):
                    each.copy_(self._hold(each))
        return out

    def _hold(self, value: Tensor, named: bool = True) -> Tensor:
        if self._replaying is not None:
            held = next(self._replaying, value)
            return held.clone() if held.shape == value.shape else value
        self._held.append(value.clone())
        if named:
            self.places.append(calling_line())
        return value


def _overlap(result: Tensor, source: Any) -> bool:
    """Whether a result shares a trained tensor's memory, as `.data` does."""
    trained = isinstance(source, Tensor) and source.requires_grad
    return trained and result.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()


def calling_line() -> str:
    frames = (frame for frame in reversed(traceback.extract_stack()) if is_users_file(frame.filename))
    return next((f"{frame.filename}, line {frame.lineno}" for frame in frames), "")
