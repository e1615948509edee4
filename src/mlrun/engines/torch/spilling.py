"""Weights in mapped temporary files, for a model that is to be sharded and may not fit one process's memory."""

import contextlib
import ctypes
import mmap
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from mlrun.errors import InputError

SMALLEST = 2**20  # bytes; a smaller tensor stays in memory
_PREFIX = "mlrun-weights-"


def is_spilled(tensor: torch.Tensor) -> bool:
    return _is_plain(tensor) and _PREFIX in (tensor.untyped_storage().filename or "")


def spilled(tensor: torch.Tensor) -> torch.Tensor:
    """A copy in a file that has no name, and so goes when the tensor does. A small tensor is returned as it is."""
    if not _is_plain(tensor) or tensor.nbytes < SMALLEST or is_spilled(tensor):
        return tensor
    with tempfile.NamedTemporaryFile(prefix=_PREFIX) as file:
        try:
            if hasattr(os, "posix_fallocate"):  # or a full disk would end the process with SIGBUS
                os.posix_fallocate(file.fileno(), 0, tensor.nbytes)
        except OSError as error:
            raise InputError(
                f"engine.shard builds the weights in files under {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a disk with room for the model's weights, once for each process."
            ) from error
        flat = torch.from_file(file.name, shared=True, size=tensor.numel(), dtype=tensor.dtype, device="cpu")
    copy = flat.view(tensor.shape).copy_(tensor.detach())
    page_out(copy)
    return copy


def page_out(tensor: torch.Tensor) -> None:
    """Takes a spilled tensor's pages out of this process's memory. Reading it brings them back."""
    if is_spilled(tensor):
        storage = tensor.untyped_storage()
        _libc.madvise(ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes()), mmap.MADV_DONTNEED)


def tensors_in(*values: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(values) if isinstance(each, torch.Tensor)]


class Spilling(TorchFunctionMode):
    """Spills each large tensor that torch makes. The values are those of a model that is built in memory."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, given = func(*args, **(kwargs or {})), tensors_in(args, kwargs)
        if isinstance(result, torch.Tensor) and _is_plain(result) and result.is_contiguous() and result.grad_fn is None:
            storages = {each.untyped_storage().data_ptr() for each in given if _is_plain(each)}
            if result._base is None and result.untyped_storage().data_ptr() not in storages:
                result.data = spilled(result)
        for tensor in given:
            page_out(tensor)
        return result


class OnDemand(TorchFunctionMode):
    """Runs a model whose parameters stay on the host: each is on the device only within the block that uses it."""

    def __init__(self, parameters: dict[str, torch.Tensor], device: torch.device, users: dict[str, set[str]]) -> None:
        """It adds to `users`, by parameter, the paths of the blocks that compute with it."""
        super().__init__()
        self._names, self._device = {id(each): name for name, each in parameters.items()}, device
        self._blocks: list[tuple[str, list[tuple[torch.Tensor, torch.Tensor]]]] = []  # innermost last
        self._brought: set[int] = set()
        self._users = users

    def block(self, path: str, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self.within(path):
            return call(*args, **kwargs)

    @contextlib.contextmanager
    def within(self, path: str) -> Iterator[None]:
        self._blocks.append((path, []))
        try:
            yield
        finally:
            with torch._C.DisableTorchFunction():
                for parameter, on_host in self._blocks.pop()[1]:
                    parameter.data = on_host
                    self._brought.remove(id(parameter))
                    page_out(on_host)

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        path, brought = self._blocks[-1]
        parameters = [each for each in tensors_in(args, kwargs) if id(each) in self._names]
        for parameter in parameters:
            if id(parameter) not in self._brought:
                self._brought.add(id(parameter))
                brought.append((parameter, parameter.data))
                parameter.data = parameter.data.to(self._device)
        result = func(*args, **(kwargs or {}))
        if parameters and tensors_in(result):  # a shape or a dtype can be read from a shard too
            for parameter in parameters:
                self._users.setdefault(self._names[id(parameter)], set()).add(path)
        return result


def saving_nothing() -> contextlib.AbstractContextManager[Any]:
    """Autograd would otherwise keep every block's weights on the device."""

    def refuse(saved: None) -> torch.Tensor:
        raise InputError("The model takes a gradient itself, which engine.shard cannot do. Set it to false.")

    return torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, refuse)


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.layout == torch.strided


_libc = ctypes.CDLL(None)
