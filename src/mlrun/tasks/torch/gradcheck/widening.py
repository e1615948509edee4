"""Runs in float64 what a torch model casts to float32 or half precision, where rounding would hide every slope."""

import traceback
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

import mlrun
from mlrun.data.listing import some
from mlrun.engines.torch.devices import HALVES

_WIDER = dict.fromkeys((torch.float32, *HALVES), torch.float64) | {torch.complex64: torch.complex128}
_TORCH, _MLRUN = (f"{Path(package.__file__ or '').parent}/" for package in (torch, mlrun))


def widen_module(module: torch.nn.Module) -> list[str]:
    """Returns the names of the weights that were narrower."""
    narrow = [name for name, each in (*module.named_parameters(), *module.named_buffers()) if each.dtype in _WIDER]
    module._apply(lambda tensor: tensor.to(_WIDER.get(tensor.dtype, tensor.dtype)))
    return narrow


class Widening(TorchDispatchMode):
    """Below autograd, so that it also reaches backward passes, and the forward passes that they repeat."""

    def __init__(self, noting: bool = True) -> None:
        super().__init__()
        self.needed = False
        self.places: dict[str, None] = {}  # at which the model casts down
        self.noting = noting

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.is_view:
            return func(*args, **kwargs)
        is_wide = args and getattr(args[0], "dtype", None) in _WIDER.values()
        if self.noting and is_wide and kwargs.get("dtype") in _WIDER:
            self.places.setdefault(_casting_line())
        written = int(func._schema.is_mutable)  # an in-place op's first argument must stay itself
        options = {name: each if name == "out" else self._widened(each) for name, each in kwargs.items()}
        return func(*args[:written], *tree_map(self._widened, args[written:]), **options)

    def notes(self) -> list[str]:
        places = some(filter(None, self.places), 3)
        note = f"The model casts to float32 or less at {places}. The check computed in float64 there."
        return [note] if places else []

    def _widened(self, value: Any) -> Any:
        dtype = value.dtype if isinstance(value, Tensor) else value if isinstance(value, torch.dtype) else None
        if dtype not in _WIDER:
            return value
        self.needed = True
        return value.to(_WIDER[dtype]) if isinstance(value, Tensor) else _WIDER[dtype]


def _casting_line() -> str:
    for frame, line in traceback.walk_stack(None):
        file = frame.f_code.co_filename
        if file.startswith(_MLRUN) and file != __file__ and frame.f_code.co_name != "__torch_function__":
            break  # the cast is mlrun's own
        if not file.startswith((_TORCH, _MLRUN)):
            return f"{file.rpartition('site-packages/')[2]}, line {line}"
    return ""
