"""Graphs as native torch kernels. Torch differentiates them itself."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from mlrun.engines.torch.devices import to_tensor, wide
from mlrun.errors import InputError
from mlrun.graph import Graph

Tensors = dict[str, Tensor]


def _reduction(reduce: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """To torch, no axes means all of them; in a Graph it means none."""
    return lambda x, axes: reduce(wide(x), axes, keepdim=True) if axes else reduce(x.unsqueeze(0), 0)


def _conv2d(x: Tensor, weight: Tensor, bias: Tensor | None = None, **layout: Any) -> Tensor:
    if x.is_cpu and weight.shape[2:] == (1, 1) and layout["stride"] != (1, 1):
        # With channels last and few of them, oneDNN's weight gradient of this writes past its buffer.
        (down, across), (rows, columns) = layout["stride"], layout["padding"]
        x = functional.pad(x, (columns, columns, rows, rows))[:, :, ::down, ::across]
        layout = {"groups": layout["groups"]}
    # Convolution and pooling are faster with channels last, and later ops keep the order.
    return functional.conv2d(x, weight.to(memory_format=torch.channels_last), bias, **layout)


def _batch_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    # With channels last, the CPU kernel sums in float32 and loses three digits.
    return torch.batch_norm(x.contiguous() if x.is_cpu else x, weight, bias, None, None, True, 0.0, eps, True)


def _layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    if weight.ndim == bias.ndim == 1:
        return functional.layer_norm(x, x.shape[-1:], weight, bias, eps)
    return functional.layer_norm(x, x.shape[-1:], eps=eps) * weight + bias


def _channel_moments(x: Tensor) -> Tensor:
    x, axes = wide(x.detach()), [0, *range(2, x.ndim)]
    mean = x.mean(axes, keepdim=True)
    return torch.stack([mean.flatten(), (x - mean).square().mean(axes)])


def _take(x: Tensor, index: Tensor, axis: int) -> Tensor:
    return x.index_select(axis, index.reshape(-1)).reshape((*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))


KERNELS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in ("neg", "exp", "log", "sqrt", "sin", "cos", "tanh", "sigmoid", "abs")},
    **{name: getattr(torch, name) for name in ("relu", "add", "sub", "mul", "div", "maximum", "isfinite", "matmul")},
    "softplus": partial(functional.softplus, threshold=40),  # the default of 20 is off by 2e-9
    "gelu": functional.gelu,
    "pow": torch.pow,
    "cast": lambda x, dtype: x.to(getattr(torch, dtype)),
    "detach": torch.detach,
    "where": torch.where,
    "equal": torch.eq,
    "less": torch.lt,
    "less_equal": torch.le,
    "not": torch.logical_not,
    "and": torch.logical_and,
    "or": torch.logical_or,
    "linear": functional.linear,
    "reshape": torch.reshape,
    "transpose": lambda x, axes: x.permute(axes),
    "broadcast": lambda x, shape: x.expand(shape),
    "slice": lambda x, bounds: x[tuple(slice(*bound) for bound in bounds)],
    "concat": lambda *parts, axis: torch.cat(parts, axis),
    "take": _take,
    "gather": lambda x, index, axis: x.gather(axis, index),
    "sum": _reduction(torch.sum),
    "max": _reduction(torch.amax),
    "variance": _reduction(partial(torch.var, correction=0)),
    "argmax": lambda x, axis: (x.byte() if x.dtype == torch.bool else x).argmax(axis, keepdim=True),
    "log_softmax": lambda x, axis: wide(x).log_softmax(axis),
    "conv2d": _conv2d,
    "max_pool2d": lambda x, kernel, stride, padding: functional.max_pool2d(x, kernel, stride, padding),
    "avg_pool2d": lambda x, kernel, stride, padding: functional.avg_pool2d(x, kernel, stride, padding),
    "batch_norm": _batch_norm,
    "channel_moments": _channel_moments,
    "layer_norm": _layer_norm,
}


class _Call(NamedTuple):
    node: int
    kernel: Callable[..., Tensor]
    sources: Sequence[int]
    frees: Sequence[int]  # the sources that nothing later reads
    line: str


def _run(calls: Sequence[_Call], values: Any) -> None:
    for index, kernel, sources, frees, line in calls:
        try:
            values[index] = kernel(*[values[source] for source in sources])
        except (RuntimeError, IndexError) as error:
            raise type(error)(f"{error}\n  at {line}") from error
        for source in frees:
            values[source] = None


class Part:
    """Some nodes of a Graph, as a function from the values that it `reads` to those that it `writes` for later ones."""

    def __init__(self, calls: Sequence[_Call]) -> None:
        made = {call.node for call in calls}
        self._calls, self.frees = calls, {source for call in calls for source in call.frees}
        self.reads = sorted({source for call in calls for source in call.sources} - made)
        self.writes = sorted(made - self.frees)

    def __call__(self, *given: Tensor) -> tuple[Tensor, ...]:
        values = dict(zip(self.reads, given, strict=True))
        _run(self._calls, values)
        return tuple(values[index] for index in self.writes)


def require_lowerable(graph: Graph) -> None:
    for node in graph.nodes:
        if node.op not in KERNELS and node.op not in ("input", "constant"):
            raise InputError(
                f"The model calls a custom Function (at {node.line}), which only the NumPy engine can run. "
                "Use engine=numpy, or write it with Tensor operations."
            )


class Lowered:
    """A Graph as a function from named tensors to named tensors."""

    def __init__(self, graph: Graph, device: torch.device) -> None:
        self.inputs, self.outputs, self._nodes = graph.inputs, graph.outputs, graph.nodes
        self._start = [
            to_tensor(node.options["value"].array, device) if node.op == "constant" else None for node in graph.nodes
        ]
        last_reader = {source: index for index, node in enumerate(graph.nodes) for source in node.inputs}
        kept = {index for _, index in graph.outputs}
        self._calls = [
            _Call(
                index,
                partial(KERNELS[node.op], **node.options) if node.attrs else KERNELS[node.op],
                node.inputs,
                [source for source in node.inputs if last_reader[source] == index and source not in kept],
                node.line,
            )
            for index, node in enumerate(graph.nodes)
            if node.op not in ("input", "constant")
        ]

    def __call__(self, inputs: Mapping[str, Tensor]) -> Tensors:
        values = self.start(inputs)
        _run(self._calls, values)
        return {name: values[index] for name, index in self.outputs}

    def start(self, inputs: Mapping[str, Tensor]) -> list[Any]:
        """A place for each node's value, with the constants and the inputs in theirs."""
        values: list[Any] = list(self._start)
        for name, index in self.inputs.items():
            values[index] = inputs[name]
        return values

    def part(self, nodes: Sequence[int]) -> "Part":
        """Of nodes that follow one another."""
        return Part([call for call in self._calls if nodes[0] <= call.node <= nodes[-1]])

    def require_shapes(self, arrays: Mapping[str, Any]) -> None:
        for name, array in arrays.items():
            if name in self.inputs and array.shape != (traced := self._nodes[self.inputs[name]].shape):
                raise ValueError(
                    f"a batch's {name} has shape {array.shape}, but the model was traced with {traced}. "
                    "Give every sample one shape, or use a torch.nn.Module."
                )
