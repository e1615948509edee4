"""Modules: named parameters and buffers, plus `forward`."""

from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any, Self

import numpy as np

from mlrun.autograd import Tensor
from mlrun.autograd.context import MODULE_PATH, setting

# The path of each module of the model being trained, by id. Paths name noise streams and Graph nodes.
PATHS: ContextVar[Mapping[int, str] | None] = ContextVar("paths", default=None)


class Parameter(Tensor):
    """A Tensor that is saved with its module and, unless `requires_grad` is false, trained."""

    __slots__ = ()

    def __init__(self, data: Any, requires_grad: bool = True) -> None:
        super().__init__(data, requires_grad)


class Module:
    """Subclass it and write `forward`. Layers and parameters are found in attributes, and in lists and dicts there."""

    training = True
    _buffer_names: tuple[str, ...] = ()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} has no forward method")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        paths = PATHS.get()
        if paths is None or id(self) not in paths:
            return self.forward(*args, **kwargs)
        with setting(MODULE_PATH, paths[id(self)]):
            return self.forward(*args, **kwargs)

    def register_buffer(self, name: str, value: Any) -> None:
        """Adds state that is saved but not trained. Change it by assigning to the attribute."""
        self._buffer_names = tuple(dict.fromkeys([*self._buffer_names, name]))
        vars(self)[name] = Tensor(value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._buffer_names:
            dtype = getattr(self, name).dtype
            value = value.to(dtype).detach() if isinstance(value, Tensor) else Tensor(value, dtype=dtype)
        super().__setattr__(name, value)

    def named_modules(self) -> list[tuple[str, "Module"]]:
        """This module, under the path "", and every module within it, each once."""
        found: dict[int, tuple[str, Module]] = {}
        pending: list[tuple[str, Module]] = [("", self)]
        while pending:
            path, module = pending.pop()
            if id(module) not in found:
                found[id(module)] = path, module
                pending.extend(reversed([pair for pair in module._members(path) if isinstance(pair[1], Module)]))
        return list(found.values())

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        """A tied weight appears once, under its first path."""
        found: dict[int, tuple[str, Tensor]] = {}
        for path, tensor in self._tensors():
            if isinstance(tensor, Parameter) or (tensor.requires_grad and tensor._call is None):
                found.setdefault(id(tensor), (path, tensor))
        return list(found.values())

    def parameters(self) -> list[Tensor]:
        return [tensor for _, tensor in self.named_parameters()]

    def named_buffers(self) -> list[tuple[str, Tensor]]:
        return [(path, getattr(owner, name)) for path, owner, name in self._buffer_places()]

    def state_dict(self) -> dict[str, np.ndarray]:
        """A copy of each parameter and buffer, by path."""
        return {path: tensor.data.copy() for path, tensor in self.named_parameters() + self.named_buffers()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        tensors = dict(self.named_parameters() + self.named_buffers())
        if tensors.keys() != state.keys():
            missing, extra = sorted(tensors.keys() - state.keys()), sorted(state.keys() - tensors.keys())
            raise ValueError(f"the state does not fit the model: missing {missing}, unexpected {extra}")
        for path, tensor in tensors.items():
            if np.shape(state[path]) != tensor.shape:
                raise ValueError(f"{path} has shape {tensor.shape} in the model, but {np.shape(state[path])} here")
        for path, tensor in tensors.items():
            tensor.data = np.array(state[path], tensor.dtype)

    def to(self, dtype: Any) -> Self:
        """Converts every float Tensor that the module holds."""
        if dtype not in (np.float32, np.float64, float) and str(dtype) not in ("float32", "float64"):
            raise ValueError(f"a module converts to float32 or float64, not {dtype!r}; the engine picks the device")
        for _, tensor in self._tensors():
            if tensor.dtype.kind == "f":
                tensor.data = tensor.data.astype(dtype, copy=False)
                tensor.grad = None if tensor.grad is None else tensor.grad.astype(dtype)
        return self

    def train(self, mode: bool = True) -> Self:
        for _, module in self.named_modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def zero_grad(self) -> None:
        for tensor in self.parameters():
            tensor.grad = None

    def _members(self, path: str) -> Iterator[tuple[str, Any]]:
        return _leaves(path, vars(self).items())

    def _tensors(self) -> Iterator[tuple[str, Tensor]]:
        for path, module in self.named_modules():
            yield from (pair for pair in module._members(path) if isinstance(pair[1], Tensor))

    def _buffer_places(self) -> list[tuple[str, "Module", str]]:
        modules = self.named_modules()
        return [(_join(path, name), module, name) for path, module in modules for name in module._buffer_names]


def _join(path: str, name: object) -> str:
    return f"{path}.{name}" if path else str(name)


def _leaves(path: str, items: Iterable[tuple[Any, Any]]) -> Iterator[tuple[str, Any]]:
    for name, value in items:
        if isinstance(value, Module | Tensor):
            yield _join(path, name), value
        elif isinstance(value, list | tuple | dict):
            yield from _leaves(_join(path, name), value.items() if isinstance(value, dict) else enumerate(value))


class ModuleList(Module):
    """Modules by position."""

    def __init__(self, modules: Iterable[Module] = ()) -> None:
        self._modules = list(modules)

    def append(self, module: Module) -> Self:
        self._modules.append(module)
        return self

    def __iter__(self) -> Iterator[Module]:
        return iter(self._modules)

    def __len__(self) -> int:
        return len(self._modules)

    def __getitem__(self, index: Any) -> Any:
        return self._modules[index]

    def _members(self, path: str) -> Iterator[tuple[str, Any]]:
        attributes = [(name, value) for name, value in vars(self).items() if name != "_modules"]
        return _leaves(path, [*enumerate(self._modules), *attributes])


class Sequential(ModuleList):
    """Feeds each module's output to the next."""

    def __init__(self, *modules: Module) -> None:
        for module in modules:
            if isinstance(module, type) or not callable(module):
                raise TypeError(f"Sequential takes layers as separate arguments, as in (ReLU(), ...), not {module!r}")
        super().__init__(modules)

    def __getitem__(self, index: Any) -> Any:
        return Sequential(*self._modules[index]) if isinstance(index, slice) else self._modules[index]

    def forward(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x
