"""A torch module's loss as something to check, and its Functions and submodules as ops to diagnose."""

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function
from torch.overrides import TorchFunctionMode

from mlrun.errors import is_users_file
from mlrun.graph import Arrays
from mlrun.verify.diagnosis import Op, custom_place, defined_at
from mlrun.verify.graphs import stop_note


class _Stops(TorchFunctionMode):
    """Keeps what `detach` gives in one pass and gives it back in later ones, so that it acts as a constant."""

    def __init__(self) -> None:
        super().__init__()
        self.places: list[str] = []
        self._held: list[Tensor] = []
        self._replaying: Iterator[Tensor] | None = None

    def recording(self) -> "_Stops":
        self.places, self._held, self._replaying = [], [], None
        return self

    def replaying(self) -> "_Stops":
        self._replaying = iter(self._held)
        return self

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        # Within a Function's forward, gradients are off and detaching stops nothing.
        if func not in (Tensor.detach, torch.detach) or not torch.is_grad_enabled() or not args[0].requires_grad:
            return out
        if self._replaying is not None:
            held = next(self._replaying, out)
            return held.clone() if held.shape == out.shape else out
        self._held.append(out.clone())
        self.places.append(_calling_line())
        return out


class ModuleSubject:
    """`loss` computes the objective from the module's present parameters, with the same noise each time."""

    def __init__(self, module: torch.nn.Module, parameters: Mapping[str, Tensor], loss: Callable[[], Tensor]) -> None:
        self._module, self._parameters, self._loss, self._stops = module, parameters, loss, _Stops()
        self.start = {name: _array(each) for name, each in parameters.items()}
        self._loaded: Arrays = dict(self.start)
        self.unreached: set[str] = set()

    def gradient(self, point: Arrays) -> Arrays:
        self._load(point)
        self._module.zero_grad()
        with self._stops.recording():
            loss = self._loss()
        if loss.requires_grad:
            loss.backward()
        self.unreached = {name for name, each in self._parameters.items() if each.grad is None}
        return {name: _array(each.grad, each) for name, each in self._parameters.items()}

    def value(self, point: Arrays) -> float:
        self._load(point)
        with self._stops.replaying():  # with gradients on, since a forward pass may take some itself
            return self._loss().item()

    def notes(self) -> list[str]:
        return [stop_note(place) for place in dict.fromkeys(self._stops.places) if place]

    def ops(self) -> Iterator[Op]:
        """The user's Functions, then modules from the innermost out, so that the first fault found is an op's own."""
        self._load(self.start)
        with _recording_functions() as functions, _recording_modules(self._module) as modules:
            self._loss()
        return (op for op in (*functions, *modules) if op.inputs)

    def _load(self, point: Arrays) -> None:
        with torch.no_grad():
            for name, array in point.items():
                if array is not self._loaded[name]:
                    self._parameters[name].copy_(torch.from_numpy(np.array(array)))
        self._loaded = dict(point)


def _array(tensor: Tensor | None, like: Tensor | None = None) -> np.ndarray:
    if tensor is None:
        assert like is not None
        return np.zeros(like.shape)
    return np.array(tensor.detach().to_dense().cpu().numpy(), np.float64)


def _calling_line() -> str:
    frames = (frame for frame in reversed(traceback.extract_stack()) if is_users_file(frame.filename))
    return next((f"{frame.filename}, line {frame.lineno}" for frame in frames), "")


def _float_outputs(value: Any) -> list[Tensor]:
    if isinstance(value, Mapping | tuple | list):
        return [
            each for item in (value.values() if isinstance(value, Mapping) else value) for each in _float_outputs(item)
        ]
    return [value] if isinstance(value, Tensor) and value.is_floating_point() else []


def _as_op(name: str, place: str, arguments: Mapping[str, Any], call: Callable[[dict[str, Any]], Any]) -> Op:
    wanted = {key: each for key, each in arguments.items() if isinstance(each, Tensor) and each.requires_grad}
    stops = _Stops()

    def run(point: Arrays) -> tuple[dict[str, Tensor], Tensor]:
        leaves = {key: torch.tensor(point[key]).to(each).requires_grad_() for key, each in wanted.items()}
        torch.manual_seed(0)
        # Copies, since an op may work in place.
        outputs = _float_outputs(call({**arguments, **{key: leaf.clone() for key, leaf in leaves.items()}}))
        return leaves, outputs[0] if len(outputs) == 1 else torch.cat(
            [each.flatten() for each in outputs] or [torch.zeros(1)]
        )

    def forward(point: Arrays) -> np.ndarray:
        with stops.replaying():
            out = run(point)[1]
        return _array(out)

    def backward(point: Arrays, weights: np.ndarray) -> Arrays:
        with stops.recording():
            leaves, out = run(point)
        if out.requires_grad:
            out.backward(torch.tensor(weights).to(out))
        return {key: _array(leaf.grad, leaf) for key, leaf in leaves.items()}

    return Op(name, place, {key: _array(each) for key, each in wanted.items()}, forward, backward)


def _numbered(arguments: tuple[Any, ...]) -> dict[str, Any]:
    return {f"argument {place + 1}": each for place, each in enumerate(arguments)}


def _descendants(kind: Any) -> Iterator[Any]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)


@contextlib.contextmanager
def _recording_functions() -> Iterator[list[Op]]:
    """Wraps `forward` rather than `apply`, which users often bind to a name when they define the Function."""
    ops: list[Op] = []

    def watch(kind: Any, forward: Callable[..., Any]) -> Any:
        takes_context = kind.setup_context is Function.setup_context

        @functools.wraps(forward)
        def watched(*arguments: Any) -> Any:
            given = _numbered(arguments[takes_context:])
            ops.append(
                _as_op(
                    kind.__name__,
                    custom_place(kind.backward, _calling_line()),
                    given,
                    lambda now: kind.apply(*now.values()),
                )
            )
            return forward(*arguments)

        return staticmethod(watched)

    kinds = [each for each in _descendants(Function) if "forward" in vars(each)]
    originals = {each: vars(each)["forward"] for each in kinds if each.__module__.partition(".")[0] != "torch"}
    for kind in originals:
        kind.forward = watch(kind, kind.forward)
    try:
        yield ops
    finally:
        for kind, forward in originals.items():
            kind.forward = forward


@contextlib.contextmanager
def _recording_modules(root: torch.nn.Module) -> Iterator[list[Op]]:
    ops: list[Op] = []
    begun: list[Op] = []

    def begin(path: str, module: torch.nn.Module, positional: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        numbered, weights = _numbered(positional), dict(module.named_parameters())
        buffers = {name: each.clone() for name, each in module.named_buffers()}

        def call(now: dict[str, Any]) -> Any:
            state = {name: each.clone() for name, each in buffers.items()} | {
                key: now[f"self.{key}"] for key in weights
            }
            given = tuple(now[key] for key in numbered), {key: now[key] for key in keywords}
            return torch.func.functional_call(module, state, *given)

        arguments = {**numbered, **keywords, **{f"self.{key}": each for key, each in weights.items()}}
        place = (defined_at(type(module).forward) or _calling_line()) + f", in the layer '{path}'" * bool(path)
        begun.append(_as_op(type(module).__name__, place, arguments, call))

    with contextlib.ExitStack() as hooks:
        for path, module in root.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(functools.partial(begin, path), with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(lambda *_: ops.append(begun.pop())))
        yield ops
