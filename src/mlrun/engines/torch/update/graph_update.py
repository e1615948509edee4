"""Applies any update Graph to live tensors, in place, and without reading anything from the device."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch

from mlrun.engines.torch.devices import HALVES
from mlrun.engines.torch.lowering import Tensors
from mlrun.engines.torch.shard_group import ShardGroup
from mlrun.engines.torch.update.fused import fuse, kernel_accepts, run_kernel
from mlrun.engines.torch.update.kernels import BINARY, COMMUTATIVE, commit, is_foreach, kernel_for
from mlrun.engines.torch.update.placement import Placement
from mlrun.engines.torch.update.schedule import Schedule, Write
from mlrun.engines.torch.update.values import Condition, Value, guarded, in_order, path_of, readers_of, values_of
from mlrun.graph import Graph

# Elements in a bucket. A CPU's temporaries should stay in its cache, and a GPU's kernels should be few.
_CPU_BUCKET, _GPU_BUCKET = 2**18, 2**24
_VIEWS = ("reshape", "transpose", "broadcast", "slice", "detach", "cast", "working", "own_rows")
Known = dict[Value, Any]


class GraphUpdate:
    def __init__(
        self,
        graph: Graph,
        state: Tensors,
        device: torch.device,
        group: ShardGroup | None = None,
        sharded: Collection[str] = (),
        fused: bool = True,
    ) -> None:
        """`state` has the live weights and slots. Of those that are `sharded` over `group`, it has this rank's rows."""
        self._device, self._group = device, group
        self._unfused = functools.cache(lambda: GraphUpdate(graph, state, device, group, sharded, fused=False))
        outputs = values_of(graph)
        if fused and device.type != "mps":
            plain = [name for name, each in state.items() if not _is_converted(each) and each.is_contiguous()]
            fuse(outputs, [name for name in plain if f"grad/{name}" in graph.inputs])
        self._reports = {name: value for name, value in outputs.items() if name not in state}
        writes = [Write(name, *guarded(name, value)) for name, value in outputs.items() if name in state]
        if sharded:
            placement = Placement(outputs.values(), {*sharded, *(f"grad/{name}" for name in sharded)})
            self._reports = {name: placement.as_whole(value) for name, value in self._reports.items()}
            writes = [
                each._replace(value=(placement.as_rows if each.name in sharded else placement.as_whole)(each.value))
                for each in writes
            ]
        writes = [each._replace(value=_apart(each.value, state)) for each in writes]
        roots = [*self._reports.values(), *(value for write in writes for value in write.needs)]
        _prepare_operands(in_order(roots), state)
        self._schedule = Schedule(
            list(self._reports.values()), writes, _CPU_BUCKET if device.type == "cpu" else _GPU_BUCKET
        )
        self._compile(readers_of(roots), set(roots))

    def apply(self, state: Tensors, inputs: Mapping[str, Any]) -> Tensors:
        """Writes to `state`, and returns the reports. Of the inputs, hyperparameters are numbers or arrays."""
        given = {"active": True, **state, **inputs}
        known: Known = self._constants | {value: given[name] for value, name in self._inputs}
        for call in self._host_calls:
            call(known, state)
        if not all(kernel_accepts(_hyper(alike[0], known)) for alike in self._fusions.values()):
            return self._unfused().apply(state, inputs)
        for call, dying in self._calls:
            call(known, state)
            for value in dying:
                del known[value]
        return {name: known[value] for name, value in self._reports.items()}

    def _compile(self, readers: Mapping[Value, list[Value]], roots: set[Value]) -> None:
        """Goes backwards, so that the first reading of a value that it meets is the last."""
        schedule = self._schedule
        self._inputs = [(value, value.name) for value in schedule.given if value.name]
        self._constants = {value: value.options["value"].array for value in schedule.given if not value.name}
        self._host_calls = [self._call([value], False) for value in schedule.on_host]
        self._fusions: dict[Any, list[Value]] = {}
        self._calls: list[tuple[Callable[[Known, Tensors], None], list[Value]]] = []
        needed = {*self._reports.values(), *schedule.given, *schedule.on_host}
        for bucket in reversed(schedule.buckets):
            if writes := [write for write in bucket.writes if write.value.op != "fused"]:
                dying = {value for write in writes for value in write.needs} - needed
                self._calls.append((functools.partial(_write, writes), list(dying)))
                needed |= dying
            for batch in reversed(bucket.batches):
                dying = {operand for value in batch for operand in value.inputs} - needed
                firsts = [value.inputs[0] for value in batch]
                in_place = len(set(firsts)) == len(batch) and all(
                    first in dying and first not in roots and _may_overwrite(first, value, batch, readers)
                    for first, value in zip(firsts, batch, strict=True)
                )
                self._calls.append((self._call(batch, in_place), list(dying)))
                needed = (needed | dying).difference(batch)
        self._calls.reverse()

    def _call(self, batch: list[Value], in_place: bool) -> Callable[[Known, Tensors], None]:
        if batch[0].op == "fused":
            alike: dict[Any, list[Value]] = {}
            for value in batch:
                rule, hyper, condition = value.options["fusion"]
                alike.setdefault((rule, *hyper.values(), condition), []).append(value)
            for key, values in alike.items():
                self._fusions.setdefault(key, []).extend(values)
            return functools.partial(_run_fused, list(alike.values()))
        kernel = kernel_for(batch, in_place, self._device, self._group)
        operands = list(zip(*(value.inputs for value in batch), strict=True))

        def call(known: Known, state: Tensors) -> None:
            known.update(zip(batch, kernel(*([known[each] for each in column] for column in operands)), strict=True))

        return call


def _run_fused(groups: Sequence[list[Value]], known: Known, state: Tensors) -> None:
    """Groups whose hyperparameters turn out equal share a kernel."""
    rule = groups[0][0].options["fusion"].rule
    launches: dict[Any, list[list[torch.Tensor]]] = {}
    for values in groups:
        known.update((value, known[value.inputs[0]]) for value in values)
        condition = values[0].options["fusion"].condition
        if _holds_on_host(condition, known):
            rows = launches.setdefault((condition.on_device, *_hyper(values[0], known).items()), [])
            rows += ([known[each] for each in value.inputs[: 2 + len(rule.slots)]] for value in values)
    for (flag, *hyper), rows in launches.items():
        run_kernel(rule, rows, dict(hyper), known[flag])


def _write(writes: Sequence[Write], known: Known, state: Tensors) -> None:
    alike: dict[Any, list[Write]] = {}
    for write in writes:
        if _holds_on_host(write.condition, known):
            alike.setdefault((write.condition.on_device, state[write.name].dtype), []).append(write)
    for (flag, _), together in alike.items():
        commit([state[each.name] for each in together], [known[each.value] for each in together], known.get(flag))


def _holds_on_host(condition: Condition, known: Known) -> bool:
    return all(known[flag] for flag in condition.on_host)


def _hyper(fused: Value, known: Known) -> dict[str, float]:
    return {name: float(known[value]) for name, value in fused.options["fusion"].hyper.items()}


def _is_converted(tensor: torch.Tensor) -> bool:
    return tensor.dtype in HALVES or tensor.is_complex()


def _apart(value: Value, state: Tensors) -> Value:
    """A value to write that is on the device, and no view of a tensor that another write may change first."""
    if value.on_host:
        return value.through("upload")
    base = value
    while base.op in _VIEWS:
        base = base.inputs[0]
    return value.through("clone") if base.name in state else value


def _prepare_operands(values: Sequence[Value], state: Tensors) -> None:
    """Gives each kernel its operands as it takes them. A foreach kernel takes a plain number in the second place."""
    converted: dict[Value, Value] = {}
    for value in values:
        path = path_of(value.name)
        if value.on_host:
            converted[value] = value.through("upload")
        elif path and _is_converted(state.get(value.name, state[f"model/{path}"])):
            converted[value] = value.through("working")
        elif value.op == "fused":
            value.inputs = (value.inputs[0], converted.get(value.inputs[1], value.inputs[1]), *value.inputs[2:])
        elif value.op != "upload":
            binary = is_foreach(value) and value.op in BINARY
            if binary and value.op in COMMUTATIVE and not value.inputs[0].shape and not value.inputs[1].on_host:
                value.inputs = value.inputs[::-1]
            number = value.inputs[1:] if binary and value.inputs[1].on_host and not value.inputs[1].shape else ()
            tensors = value.inputs[:1] if number else value.inputs
            value.inputs = (*(converted.get(each, each) for each in tensors), *number)


def _may_overwrite(operand: Value, result: Value, batch: list[Value], readers: Mapping[Value, list[Value]]) -> bool:
    """Only arithmetic has made or read the operand, so it has no alias, and no other result of the batch needs it."""
    fresh = is_foreach(operand) and all(map(is_foreach, readers[operand]))
    return (
        fresh
        and operand.shape == result.shape
        and all(each is result or each not in batch for each in readers[operand])
    )
