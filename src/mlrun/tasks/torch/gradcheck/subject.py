"""A torch module's loss as the subject of a gradient check, and its Functions and submodules as ops to diagnose."""

import contextlib
import copy
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function
from torch.overrides import TorchFunctionMode

from mlrun.checks.diagnosis import Op, custom_place, defined_at, in_layer, stop_note
from mlrun.engines.torch.arrays import as_real
from mlrun.graph import Arrays
from mlrun.tasks.torch.gradcheck.module_state import ModuleState
from mlrun.tasks.torch.gradcheck.stops import Stops, calling_line
from mlrun.tasks.torch.gradcheck.widening import Widening, widen_module


class ModuleSubject:
    """`loss` computes the objective from the module's present parameters, with the same noise each time."""

    graph = None

    def __init__(self, roots: Mapping[str, Any], parameters: Mapping[str, Tensor], loss: Callable[[], Tensor]) -> None:
        """`roots` are the module, as `model`, and any other object that may keep state between passes."""
        self._module, self._parameters, self._loss = roots["model"], parameters, loss
        self._narrow = widen_module(self._module)
        self._state, self._stops, self._widening = ModuleState(roots), Stops(), Widening()
        self.start = {name: _array(each) for name, each in parameters.items()}
        self._loaded: Arrays = dict(self.start)
        self.unreached: Collection[str] = ()

    def gradient(self, point: Arrays) -> Arrays:
        self._load(point)
        self._module.zero_grad()
        with self._one_pass():
            with self._stops.recording():
                loss = self._loss()
            self._widening.noting = False
            if loss.requires_grad:
                loss.backward()
        self.unreached = {name for name, each in self._parameters.items() if each.grad is None}
        return {name: _gradient(each) for name, each in self._parameters.items()}

    def value(self, point: Arrays) -> float:
        self._load(point)
        with self._one_pass(), self._stops.replaying():  # with gradients on, since a forward pass may take some itself
            return self._loss().item()

    def notes(self) -> list[str]:
        notes = [stop_note(place) for place in dict.fromkeys(self._stops.places) if place]
        if self._narrow:
            notes.append(f"Weights in half precision, such as {self._narrow[0]}, were checked in float64.")
        return [*notes, *self._widening.notes(), *self._state.notes()]

    def ops(self) -> Iterator[Op]:
        """The user's Functions, then modules from the innermost out, so that the first fault found is an op's own."""
        self._load(self.start)
        as_op = functools.partial(_as_op, self._one_pass)
        with self._one_pass(), contextlib.ExitStack() as hooks:
            functions, modules = _record_functions(as_op, hooks), _record_modules(self._module, as_op, hooks)
            self._loss()
        return (op for op in (*functions, *modules) if op.inputs and _repeats(op))

    @contextlib.contextmanager
    def _one_pass(self) -> Iterator[None]:
        """Widening is slow, so it stays only if the first pass had a use for it."""
        widening = self._widening
        try:
            with widening if widening.noting or widening.needed else contextlib.nullcontext():
                yield
        finally:
            self._state.reset()

    def _load(self, point: Arrays) -> None:
        with torch.no_grad():
            for name, array in point.items():
                if array is not self._loaded[name]:
                    self._parameters[name].copy_(_tensor(array, self._parameters[name]))
        self._loaded = dict(point)


def _array(tensor: Tensor) -> np.ndarray:
    """A complex number counts as two real ones, and torch's gradient for it holds both their derivatives."""
    return np.array(as_real(tensor.detach().to_dense()).cpu().double().numpy())


def _gradient(leaf: Tensor) -> np.ndarray:
    return _array(torch.zeros_like(leaf) if leaf.grad is None else leaf.grad)


def _tensor(array: np.ndarray, like: Tensor) -> Tensor:
    tensor = torch.from_numpy(np.array(array, order="C"))
    return (torch.view_as_complex(tensor) if like.is_complex() else tensor).to(like)


def _float_outputs(value: Any) -> list[Tensor]:
    if isinstance(value, Mapping | tuple | list):
        items = value.values() if isinstance(value, Mapping) else value
        return [each for item in items for each in _float_outputs(item)]
    return [as_real(value)] if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()) else []


class _Detaching(TorchFunctionMode):
    """Lets `deepcopy` through tensors that are part of a graph."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].detach().clone() if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


def _copied(value: Any) -> Any:
    """An op may write to what it is given, as attention does to its cache."""
    with _Detaching(), contextlib.suppress(TypeError):
        return copy.deepcopy(value)
    return value


def _as_op(
    one_pass: Callable[[], Any], name: str, place: str, given: Mapping[str, Any], call: Callable[[dict[str, Any]], Any]
) -> Op:
    wanted = {key: each for key, each in given.items() if isinstance(each, Tensor) and each.requires_grad}
    others, stops = {key: None if key in wanted else _copied(each) for key, each in given.items()}, Stops()

    def run(point: Arrays, holding: Stops) -> tuple[dict[str, Tensor], Tensor]:
        leaves = {key: _tensor(point[key], each).requires_grad_() for key, each in wanted.items()}
        arguments = {key: leaves[key].clone() if key in wanted else _copied(each) for key, each in others.items()}
        torch.manual_seed(0)
        with holding:
            outputs = _float_outputs(call(arguments))
        if len(outputs) == 1:
            return leaves, outputs[0]
        return leaves, torch.cat([each.flatten() for each in outputs] or [torch.zeros(1)])

    def forward(point: Arrays) -> np.ndarray:
        with one_pass():
            return _array(run(point, stops.replaying())[1])

    def backward(point: Arrays, weights: np.ndarray) -> Arrays:
        with one_pass():
            leaves, out = run(point, stops.recording())
            if out.requires_grad:
                out.backward(torch.tensor(weights).to(out))
        return {key: _gradient(leaf) for key, leaf in leaves.items()}

    return Op(name, place, {key: _array(each) for key, each in wanted.items()}, forward, backward)


def _repeats(op: Op) -> bool:
    """A layer that works only within its model cannot be checked alone."""
    try:
        return np.array_equal(op.forward(op.inputs), op.forward(op.inputs), equal_nan=True)
    except Exception:
        return False


def _numbered(arguments: tuple[Any, ...]) -> dict[str, Any]:
    return {f"argument {place + 1}": each for place, each in enumerate(arguments)}


def _descendants(kind: Any) -> Iterator[Any]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)


def _record_functions(as_op: Callable[..., Op], hooks: contextlib.ExitStack) -> list[Op]:
    """Wraps `forward` rather than `apply`, which users often bind to a name when they define the Function."""
    ops: list[Op] = []

    def watch(kind: Any, forward: Callable[..., Any]) -> Any:
        takes_context = kind.setup_context is Function.setup_context

        @functools.wraps(forward)
        def watched(*arguments: Any) -> Any:
            given = _numbered(arguments[takes_context:])
            place = custom_place(kind.backward, calling_line())
            ops.append(as_op(kind.__name__, place, given, lambda now: kind.apply(*now.values())))
            return forward(*arguments)

        return staticmethod(watched)

    for kind in dict.fromkeys(_descendants(Function)):
        if "forward" in vars(kind) and kind.__module__.partition(".")[0] != "torch":
            hooks.callback(setattr, kind, "forward", vars(kind)["forward"])
            kind.forward = watch(kind, kind.forward)
    return ops


def _record_modules(root: torch.nn.Module, as_op: Callable[..., Op], hooks: contextlib.ExitStack) -> list[Op]:
    ops: list[Op] = []
    begun: list[Op] = []

    def begin(path: str, module: torch.nn.Module, positional: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        numbered, weights = _numbered(positional), dict(module.named_parameters())
        buffers = {name: each.clone() for name, each in module.named_buffers()}

        def call(now: dict[str, Any]) -> Any:
            state = {name: each.clone() for name, each in buffers.items()}
            state |= {key: now[f"self.{key}"] for key in weights}
            given = tuple(now[key] for key in numbered), {key: now[key] for key in keywords}
            return torch.func.functional_call(module, state, *given)

        arguments = {**numbered, **keywords, **{f"self.{key}": each for key, each in weights.items()}}
        place = in_layer(defined_at(type(module).forward) or calling_line(), path)
        begun.append(as_op(type(module).__name__, place, arguments, call))

    for path, module in root.named_modules():
        hooks.enter_context(module.register_forward_pre_hook(functools.partial(begin, path), with_kwargs=True))
        hooks.enter_context(module.register_forward_hook(lambda *_: ops.append(begun.pop())))
    return ops
