"""Tensors as State entries and back, with their dtype kept and no needless copy, and converting a model's dtype."""

import threading
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from mlrun.engines.torch.shard_group import group_of, local
from mlrun.engines.torch.spilling import is_spilled, page_out
from mlrun.runs.lazy import LiveArray, Shard


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """A copy."""
    return np.array(view_of(tensor), order="C") if tensor.is_cpu else np.asarray(view_of(tensor), order="C")


def view_of(tensor: torch.Tensor) -> np.ndarray:
    """It shares the memory of a tensor on the CPU."""
    if tensor.dtype == torch.bfloat16:
        import ml_dtypes

        return view_of(tensor.detach().view(torch.int16)).view(ml_dtypes.bfloat16)
    return tensor.numpy(force=True)


def to_torch(array: Any) -> torch.Tensor:
    """A copy, on the CPU."""
    return shared_tensor(np.array(array, order="C"))


def shared_tensor(array: np.ndarray) -> torch.Tensor:
    """It shares the array's memory, and so is not to be written to."""
    if array.dtype.name == "bfloat16":
        return shared_tensor(array.view(np.int16)).view(torch.bfloat16)
    with warnings.catch_warnings(action="ignore"):  # of an array that is read-only
        return torch.from_numpy(array if min(array.strides, default=0) >= 0 else array.copy())


def as_real(tensor: torch.Tensor) -> torch.Tensor:
    """Complex numbers as pairs of real ones."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def stand_in(tensor: torch.Tensor) -> np.ndarray:
    """An array of the tensor's shape and dtype that takes no memory."""
    return np.broadcast_to(view_of(torch.zeros((), dtype=tensor.dtype, device="cpu")), tensor.shape)


def live_entry(tensor: torch.Tensor, lock: "threading.Lock | None" = None) -> Any:
    """A State entry that reads the tensor only when it is saved. Of a sharded tensor, it has this rank's rows."""
    own = local(tensor).detach()

    def fetch() -> np.ndarray:
        if not is_spilled(own):
            return view_of(own)
        copy = to_numpy(own)
        page_out(own)
        return copy

    entry, group = LiveArray(tuple(own.shape), stand_in(own).dtype, fetch, lock), group_of(tensor)
    return Shard(entry, group.rows(len(tensor)).start, tuple(tensor.shape)) if group else entry


def read_entry(entry: Any, like: torch.Tensor | None = None) -> torch.Tensor:
    """On the CPU, and not to be written to. Where `like` is sharded, only the rows that this rank has of it."""
    if isinstance(entry, Shard):
        entry = entry.local
    elif like is not None and (group := group_of(like)):
        entry = entry[group.rows(len(like))]
    return shared_tensor(np.asarray(entry))


def convert_module(module: torch.nn.Module, dtype: torch.dtype) -> torch.nn.Module:
    """For a float64 run, widens float32 and complex64 tensors. Any other dtype is the model's own choice, and stays."""
    wider = {torch.float32: torch.float64, torch.complex64: torch.complex128} if dtype == torch.float64 else {}
    return module._apply(lambda tensor: tensor.to(wider[tensor.dtype]) if tensor.dtype in wider else tensor)


def input_dtype(module: torch.nn.Module, dtype: torch.dtype) -> torch.dtype:
    """That of the model's float parameters where they all agree, and else the run's."""
    dtypes = {each.dtype for each in module.parameters() if each.is_floating_point()}
    return dtypes.pop() if len(dtypes) == 1 else dtype


@torch.no_grad()
def load_weights(tensors: Mapping[str, torch.Tensor], stored: Mapping[str, Any], dtype: torch.dtype) -> None:
    """Copies into live tensors. Some checkpoints hold every float and complex weight as real numbers of `dtype`."""
    for name, tensor in tensors.items():
        value, own = read_entry(stored[name], tensor), local(tensor)
        if own.is_complex() and not value.is_complex() and torch.equal(own.real.to("cpu", dtype), value):
            continue  # as built, so the imaginary part is known
        if own.is_floating_point() and value.dtype == dtype != own.dtype:
            tensor.data = value.to(own.device, copy=True)  # as it was trained
        elif not own.is_cpu or (value.data_ptr(), value.stride()) != (own.data_ptr(), own.stride()):
            own.copy_(value)
        page_out(own)
