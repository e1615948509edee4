"""The backward pass over op calls. Its order follows the graph's shape and never its timing, so sums repeat exactly."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mlrun.errors import suggest
from mlrun.stochastic import trees
from mlrun.stochastic.runs import CallID, RunID

if TYPE_CHECKING:
    from mlrun.stochastic.ops import Op, OpResult

Overrides = Mapping[int, Callable]  # by the op's id


def backpropagate(
    roots: Sequence[tuple[OpResult, Any]], overrides: Overrides | None = None, varying_only: bool = False
) -> list[OpResult]:
    """Returns the calls that a gradient reached, consumers first. `varying_only` skips what leads to no weight."""
    order = _consumers_first([call for call, _ in roots], varying_only)
    for call in order:
        call.grad = call._grad_input = None
    for call, grad in roots:
        call.grad = grad
    for call in order:
        if call.grad is None or (varying_only and not any(source._varies for source in call._sources)):
            continue
        op = call.op
        backward = overrides.get(id(op), op.backward) if overrides else op.backward
        try:
            returned = backward(op.ctx, *call._unwrapped_inputs(), call.grad, CallID(call._run, call._index))
            _distribute(call, returned, varying_only)
        except Exception as error:
            call._run.raised = error, call
            raise
    return [call for call in order if call.grad is not None]


def _consumers_first(roots: Iterable[OpResult], varying_only: bool) -> list[OpResult]:
    """Found without recursion, so that depth is no limit."""
    order: list[OpResult] = []
    seen = set()
    stack = [(root, False) for root in roots]
    while stack:
        call, expanded = stack.pop()
        if expanded:
            order.append(call)
        elif call not in seen:
            seen.add(call)
            stack.append((call, True))
            for source in call._sources:
                if source._varies or not varying_only:
                    stack.append((source, False))
    order.reverse()
    return order


def _distribute(call: OpResult, returned: Any, varying_only: bool) -> None:
    name = call.op.name
    try:
        arg_grads, kwarg_grads = returned
        count, keys = len(arg_grads), kwarg_grads.keys()
    except (TypeError, ValueError, AttributeError):
        raise TypeError(f"the backward of '{name}' must return (a list, a dict), not {returned!r:.80}") from None
    if count != len(call._args):
        raise ValueError(
            f"The backward of '{name}' gives {count} positional gradients for {len(call._args)} positional inputs "
            f"(argument 2 is {'shorter' if count < len(call._args) else 'longer'} than argument 1). "
            "Only *args are positional; other gradients go in the dict, by parameter name."
        )
    if keys != call._kwargs.keys():
        raise ValueError(
            f"Mismatch between grads and inputs in the backward of '{name}': it gives {list(keys)} for "
            f"{list(call._kwargs)}. Give each input a gradient, or None."
        )
    call._grad_input = arg_grads, kwarg_grads
    if call._sources:
        for given, grad in zip(call._args, arg_grads, strict=True):
            _send(call, given, grad, varying_only)
        for key, given in call._kwargs.items():
            _send(call, given, kwarg_grads[key], varying_only)


def _send(consumer: OpResult, given: Any, grad: Any, varying_only: bool) -> None:
    if grad is None:
        return
    result = type(consumer)
    if isinstance(given, result):
        if given._varies or not varying_only:
            try:
                given.grad = grad if given.grad is None else trees.add(given.grad, grad)
            except ValueError as error:
                raise ValueError(
                    f"Mismatched gradient structures for the result of '{given.op.name}': "
                    f"its other consumers and '{consumer.op.name}' send {error}"
                ) from None
    elif isinstance(given, trees.CONTAINERS) and any(isinstance(leaf, result) for leaf in trees.leaves(given)):
        if getattr(grad, "shape", ())[:1] == (len(given),):  # an array for a list of results
            grad = list(grad)
        if not trees.same_level(given, grad):
            raise ValueError(
                f"Mismatched gradient structures in the backward of '{consumer.op.name}': it sends "
                f"{trees.outline(grad)} for the input {trees.outline(given)}"
            )
        for key, child in trees.items(given):
            _send(consumer, child, grad[key], varying_only)


def overrides_for(run: RunID, backward_fns: Mapping[Any, Callable]) -> Overrides:
    """A name or class that matches no op of the run is refused. An op itself cannot be misspelt, so it need not."""
    keys = {id(call.op): _keys_of(call.op) for call in run.calls}
    known = {key for each in keys.values() for key in each}
    for key in backward_fns:
        if isinstance(key, str | type) and key not in known:
            hint = suggest(key, {each for each in known if isinstance(each, str) and "." not in each}, "ops")
            raise ValueError(f"backward_fns has {key!r}, which matches no op of this run. {hint}")
        if not isinstance(key, str | type) and not hasattr(key, "get_call_ids"):
            raise TypeError(f"a key of backward_fns is an op, a name or a class, not {key!r}")
    chosen = {op: backward_fns[key] for op, each in keys.items() for key in reversed(each) if key in backward_fns}
    return chosen | {id(key): function for key, function in backward_fns.items() if not isinstance(key, str | type)}


def _keys_of(op: Op) -> list[str | type]:
    """In order of precedence."""
    cls = type(op)
    modules = [cls.__module__, *[__package__] * cls.__module__.startswith(f"{__package__}.")]
    own = [op.name] if op.name != cls.__name__ else []
    return [*own, *(f"{module}.{cls.__name__}" for module in modules), cls, cls.__name__]
