"""Ops, the results of calling them, and the context in which each call's record is kept."""

from __future__ import annotations

import asyncio
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import Token
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar

import numpy as np

from mlrun.stochastic import trees
from mlrun.stochastic.backward import backpropagate, overrides_for
from mlrun.stochastic.runs import CALL, RUN, CallID, RunID
from mlrun.stochastic.trees import CONTAINERS

T = TypeVar("T")
GradInType: TypeAlias = tuple[list[Any], dict[str, Any]]

UNFINISHED: Any = object()  # the value of a call that has not returned
_ABSENT: Any = object()


class OpResult(Generic[T]):
    """What a call returned, and how. Indexing or unpacking it gives results too, through which gradients flow."""

    __slots__ = (
        "__weakref__", "_args", "_grad_input", "_index", "_kept", "_kwargs", "_run", "_sources", "_varies", "grad",
        "op", "value",
    )  # fmt: skip

    def __init__(self, op: Op, run: RunID, args: Sequence[Any], kwargs: dict[str, Any], sources: list[OpResult]):
        self.op, self._run, self._index, self._sources = op, run, len(run.calls), sources
        names = op._positional_names
        self._args = args[len(names) :]
        self._kwargs = dict(zip(names, args, strict=False), **kwargs) if args else kwargs
        self.value: T = UNFINISHED
        self.grad: Any = None  # summed over its consumers; None if the last backward pass did not reach it
        self._grad_input: GradInType | None = None
        self._kept: dict[str, Any] | None = None
        self._varies = False  # whether a small change of the trained weights changes the value smoothly
        run.calls.append(self)

    @property
    def call_id(self) -> CallID:
        return CallID(self._run, self._index)

    @property
    def inputs(self) -> tuple[list[Any], dict[str, Any]]:
        """What went to `*args`, and all else by parameter name; results are still wrapped."""
        return list(self._args), dict(self._kwargs)

    def compute_grads(self, grad_output: Any = None, backward_fns: Mapping[Any, Callable] | None = None) -> None:
        """Runs backward through this result's ancestors. With the default root gradient, 0.0, what flows back is the
        derivative of their log-probability.

        `backward_fns` replaces the `backward` of ops, given by instance, name, "module.Class", class or "Class".
        """
        overrides = overrides_for(self._run, backward_fns) if backward_fns else None
        backpropagate([(self, 0.0 if grad_output is None else grad_output)], overrides)

    def __getitem__(self, key: Any) -> OpResult:
        whole: Any = self.value
        if isinstance(key, OpResult):
            key = key.value
        value = whole[key]
        part: OpResult = OpResult(_ITEM, self._run, (self, key), {}, [self])
        part.value = value
        return part

    def __iter__(self) -> Iterator[Any]:
        whole: Any = self.value
        return iter(whole) if isinstance(whole, dict) else (self[index] for index in range(len(whole)))

    def __bool__(self) -> bool:
        return bool(self.value)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int | float | str | np.generic):  # `action == 1` would always be false
            raise TypeError(f"the result of '{self.op.name}' is compared with {other!r}. Compare its .value.")
        return self is other

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"OpResult({self.op.name}: {'unfinished' if self.value is UNFINISHED else repr(self.value)})"

    def _unwrapped_inputs(self) -> GradInType:
        return [_unwrap(each, []) for each in self._args], {k: _unwrap(each, []) for k, each in self._kwargs.items()}


ResultOrValue: TypeAlias = OpResult[T] | T


class OpCtx:
    """The records of an op's calls: `input`, `output`, `grad_output`, `grad_input`, `weight`, and what it adds."""

    def __init__(self, op: Op) -> None:
        self.op = op

    def get(self, call_id: CallID, key: str, default: Any = _ABSENT) -> Any:
        call = self._find(call_id)
        value = _ABSENT if call is None else _read(call, key)
        if value is _ABSENT and default is _ABSENT:
            raise KeyError(f"'{self.op.name}' has no '{key}' for {call_id}")
        return default if value is _ABSENT else value

    def update(self, call_id: CallID, key: str, value: Any) -> None:
        call = self._find(call_id)
        if call is None:
            raise KeyError(f"{call_id} is not a call of '{self.op.name}'")
        if call._kept is None:
            call._kept = {}
        call._kept[key] = value

    def _find(self, call_id: CallID) -> OpResult | None:
        run, index = call_id
        call = run.calls[index] if isinstance(run, RunID) and 0 <= index < len(run.calls) else None
        return call if call is not None and call.op is self.op else None


def _read(call: OpResult, key: str) -> Any:
    if call._kept and key in call._kept:
        return call._kept[key]
    if key == "output":
        return _ABSENT if call.value is UNFINISHED else call
    if key == "input":
        return call.inputs
    if key == "weight":
        return call._run.weight
    if key == "grad_output":
        return call.grad
    return call._grad_input if key == "grad_input" and call._grad_input is not None else _ABSENT


class Op(Generic[T]):
    """A node of a compute graph. Define `async forward` and, for a gradient to pass through it, `backward`."""

    _trained: ClassVar[bool] = False  # its output depends on weights that a run trains
    _passes_gradient = True  # its output follows its inputs smoothly

    @functools.cached_property
    def name(self) -> str:
        return type(self).__name__

    @functools.cached_property
    def ctx(self) -> OpCtx:
        return OpCtx(self)

    def set_name(self, name: str) -> None:
        vars(self).update(name=name, _named=True)

    def get_call_ids(self, run_ids: Iterable[RunID]) -> set[CallID]:
        calls = (call for run in run_ids for call in run.calls)
        return {call.call_id for call in calls if call.op is self and call.value is not UNFINISHED}

    async def forward(self, *args: Any, **kwargs: Any) -> T:
        raise NotImplementedError(f"{type(self).__name__} needs an `async def forward`")

    @classmethod
    def backward(
        cls, ctx: OpCtx, input_args: list[Any], input_kwargs: dict[str, Any], grad_output: Any, call_id: CallID
    ) -> GradInType:
        """A gradient for each input, filed as the inputs are. None for an input cuts that edge."""
        if input_args or input_kwargs:
            raise NotImplementedError(f"{cls.__name__} has no backward. {NO_DERIVATIVE}")
        return [], {}

    async def __call__(self, *args: Any, **kwargs: Any) -> OpResult[T]:
        run, run_token = RUN.get(), None
        sources: list[OpResult] = []
        values = [_unwrap(each, sources) for each in args]
        named = {key: _unwrap(each, sources) for key, each in kwargs.items()} if kwargs else kwargs
        for source in sources:
            if source._run is not run:
                raise RuntimeError(
                    f"args and kwargs must have the same run_id: '{self.name}' is given a result of '{source.op.name}' "
                    "from another run. Call both within one compute_graph() (join=True, in a task), or pass its .value."
                )
        if run is None:
            run = RunID()
            run.task, run_token = asyncio.current_task(), RUN.set(run)
        elif run.closed:
            raise asyncio.CancelledError
        call: OpResult[T] = OpResult(self, run, args, kwargs, sources)
        token: Token | None = CALL.set(call)
        try:
            value = await self.forward(*values, **named)
            if isinstance(value, OpResult):
                raise TypeError("forward returns an op's result. Return its .value, or compose ops in a plain function")
            call.value = value
        except BaseException as error:
            call._kept = {"raised": True}
            if run.raised is None or run.raised[0] is not error:
                run.raised = error, call
            if isinstance(error, GeneratorExit):  # abandoned, and being collected in some other context
                token = run_token = None
            raise
        finally:
            if token:
                CALL.reset(token)
            if run_token:
                RUN.reset(run_token)
        return call

    def _signature(self) -> inspect.Signature:
        """That by which arguments are filed."""
        if inspect.isfunction(type(self).forward) and not inspect.iscoroutinefunction(inspect.unwrap(self.forward)):
            raise TypeError(f"{type(self).__name__}.forward must be `async def`")
        return inspect.signature(self.forward)

    @functools.cached_property
    def _positional_names(self) -> tuple[str, ...]:
        try:
            parameters = self._signature().parameters.values()
        except ValueError:  # a built-in without a signature
            return ()
        return tuple(each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD)


NO_DERIVATIVE = (
    'Give it a derivative (TensorOp, or an Op with backward), sample its input with estimator="score", '
    "or cut the gradient with StopGradOp."
)


def _unwrap(value: Any, sources: list[OpResult]) -> Any:
    """A container is copied only if it holds a result."""
    if isinstance(value, OpResult):
        sources.append(value)
        return value.value
    if not isinstance(value, CONTAINERS):
        return value
    before = len(sources)
    children = [_unwrap(child, sources) for _, child in trees.items(value)]
    return trees.rebuilt(value, children) if len(sources) > before else value


class _Item(Op):
    name = "item"
    _positional_names = ("whole", "key")

    @classmethod
    def backward(
        cls, ctx: OpCtx, input_args: list[Any], input_kwargs: dict[str, Any], grad_output: Any, call_id: CallID
    ) -> GradInType:
        whole, key = input_kwargs["whole"], input_kwargs["key"]
        if isinstance(whole, CONTAINERS):
            grad = trees.filled(whole if isinstance(whole, dict) else list(whole), 0.0)
            grad[key] = grad_output if isinstance(grad_output, CONTAINERS) else trees.filled(whole[key], grad_output)
        elif hasattr(whole, "shape"):
            grad = np.zeros(tuple(whole.shape))
            np.add.at(grad, key, np.asarray(grad_output))
        else:
            grad = 0.0
        return [], {"whole": grad, "key": None}


_ITEM = _Item()
