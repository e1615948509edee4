"""A portable model's Graph as ONNX."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from mlrun.errors import InputError
from mlrun.graph import Node, State
from mlrun.tasks.portable.free_batch import Ramp, Size

OPSET = 18


class Builder:
    """Collects the nodes and constants of an ONNX graph. Its methods take and return the names of values."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix  # of the names that it makes up
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self.rows = ""  # the batch size, as a list of one number
        self.dtype = "float32"  # of the first operand of the node being lowered

    def __call__(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{self._prefix}{op.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def constant(self, value: Any, dtype: str | None = None, name: str = "") -> str:
        name = name or f"{self._prefix}constant_{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(value, dtype or self.dtype), name))
        return name

    def sizes(self, sizes: Sequence[int | Size]) -> str:
        offsets = self.constant([each.offset if isinstance(each, Size) else each for each in sizes], "int64")
        if not any(isinstance(each, Size) for each in sizes):
            return offsets
        slopes = self.constant([each.slope if isinstance(each, Size) else 0 for each in sizes], "int64")
        return self("Add", self("Mul", slopes, self.rows), offsets)

    def cast(self, x: str, dtype: str) -> str:
        return self("Cast", x, to=_type(dtype))


def _type(dtype: str) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _plain(op: str) -> Callable[..., str]:
    return lambda b, *inputs: b(op, *inputs)


def _reduction(op: str) -> Callable[..., str]:
    return lambda b, x, axes: b(op, x, b.sizes(axes)) if axes else x


def _gelu(b: Builder, x: str) -> str:
    erf = b("Erf", b("Mul", x, b.constant(math.sqrt(0.5))))
    return b("Mul", b("Mul", x, b.constant(0.5)), b("Add", erf, b.constant(1)))


def _linear(b: Builder, x: str, weight: str, bias: str | None = None) -> str:
    product = b("MatMul", x, b("Transpose", weight))
    return b("Add", product, bias) if bias else product


def _slice(b: Builder, x: str, bounds: Sequence[Sequence[Any]]) -> str:
    starts, stops, steps = (b.sizes(each) for each in zip(*bounds, strict=True))
    return b("Slice", x, starts, stops, b.sizes(range(len(bounds))), steps)


def _variance(b: Builder, x: str, axes: Sequence[int]) -> str:
    mean = _reduction("ReduceMean")
    centred = b("Sub", x, mean(b, x, axes))
    return mean(b, b("Mul", centred, centred), axes)


def _layer_norm(b: Builder, x: str, weight: str, bias: str, eps: float) -> str:
    spread = b("Sqrt", b("Add", _variance(b, x, [-1]), b.constant(eps)))
    return b("Add", b("Mul", b("Div", b("Sub", x, b("ReduceMean", x, b.sizes([-1]))), spread), weight), bias)


def _pool(op: str, **fixed: int) -> Callable[..., str]:
    return lambda b, x, kernel, stride, padding: b(
        op, x, kernel_shape=kernel, strides=stride, pads=padding * 2, **fixed
    )


_SAME_NAME = (
    "Neg Exp Log Sqrt Sin Cos Tanh Sigmoid Softplus Abs Relu Add Sub Mul Div Where Equal Less Not And Or MatMul"
)
LOWERINGS: dict[str, Callable[..., str]] = {
    **{op.lower(): _plain(op) for op in _SAME_NAME.split()},
    "maximum": _plain("Max"),
    "less_equal": _plain("LessOrEqual"),
    "detach": _plain("Identity"),
    "gelu": _gelu,
    "pow": lambda b, x, exponent: b("Pow", x, b.constant(exponent)),
    "cast": lambda b, x, dtype: b.cast(x, dtype),
    "isfinite": lambda b, x: b("Less", b("Abs", b.cast(x, "float64")), b.constant(np.inf, "float64")),
    "linear": _linear,
    "reshape": lambda b, x, shape: b("Reshape", x, b.sizes(shape)),
    "transpose": lambda b, x, axes: b("Transpose", x, perm=axes),
    "broadcast": lambda b, x, shape: b("Expand", x, b.sizes(shape)),
    "slice": _slice,
    "concat": lambda b, *parts, axis: b("Concat", *parts, axis=axis),
    "take": lambda b, x, index, axis: b("Gather", x, index, axis=axis),
    "gather": lambda b, x, index, axis: b("GatherElements", x, index, axis=axis),
    "sum": _reduction("ReduceSum"),
    "max": _reduction("ReduceMax"),
    "variance": _variance,
    "argmax": lambda b, x, axis: b("ArgMax", b.cast(x, "int32") if b.dtype == "bool" else x, axis=axis),
    "log_softmax": lambda b, x, axis: b("LogSoftmax", x, axis=axis),
    "conv2d": lambda b, *inputs, stride, padding, dilation, groups: b(
        "Conv", *inputs, strides=stride, pads=padding * 2, dilations=dilation, group=groups
    ),
    "max_pool2d": _pool("MaxPool"),
    "avg_pool2d": _pool("AveragePool", count_include_pad=1),
    "layer_norm": _layer_norm,
}
# These use the statistics of a batch, which a trained model does not.
TRAINING_ONLY = ("batch_norm", "channel_moments")


def to_onnx(nodes: Sequence[Node], outputs: Sequence[tuple[str, int]], weights: State) -> onnx.ModelProto:
    """`nodes` are as `free_batch.generalise` gives them."""
    b, values = Builder(), list[str]()
    fed = [node for node in nodes if node.op == "input" and node.options["name"].partition("/")[0] == "x"]
    if not fed:
        raise InputError("The model's output does not depend on its input, so there is nothing to export as ONNX.")
    b.rows = b("Shape", fed[0].options["name"], end=1)
    for node in nodes:
        b.dtype = nodes[node.inputs[0]].dtype if node.inputs else node.dtype
        values.append(_lower(b, node, [values[index] for index in node.inputs], weights))
    b.nodes += [helper.make_node("Identity", [values[index]], [name]) for name, index in outputs]
    inputs = [_declared(node.options["name"], node) for node in fed]
    results = [_declared(name, nodes[index]) for name, index in outputs]
    graph = helper.make_graph(b.nodes, "mlrun", inputs, results, b.initializers)
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=helper.find_min_ir_version_for(opsets))


def _lower(b: Builder, node: Node, inputs: list[str], weights: State) -> str:
    options = node.options
    if node.op == "input" and options["name"] in weights:
        return b.constant(weights[options["name"]], name=options["name"])
    if node.op == "input" and options["name"].partition("/")[0] == "x":
        return options["name"]
    if node.op == "constant" and isinstance(options["value"], Ramp):
        return _ramp(b, options["value"], node)
    if node.op == "constant":
        return b.constant(options["value"].array)
    if node.op not in LOWERINGS:
        reasons = {"input": "needs targets or random numbers to predict", "custom": "calls a custom Function"}
        reasons |= dict.fromkeys(TRAINING_ONLY, "normalises by the statistics of its batch")
        reason = reasons.get(node.op, f"calls {node.op}")
        place = f" (at {node.line})" if node.line and node.op != "input" else ""
        raise InputError(f"The model {reason}{place}, which ONNX cannot hold. Export its weights as .safetensors.")
    return LOWERINGS[node.op](b, *inputs, **options)


def _ramp(b: Builder, ramp: Ramp, node: Node) -> str:
    if ramp.step is None:
        return b("Expand", b.constant(ramp.first), b.sizes(node.shape))
    shape = b.sizes([size if isinstance(size, Size) else 1 for size in node.shape])
    numbers = b("Range", b.constant(0, "int64"), b("ReduceProd", shape, keepdims=0), b.constant(1, "int64"))
    return b(
        "Add", b.constant(ramp.first), b("Mul", b("Reshape", b.cast(numbers, node.dtype), shape), b.constant(ramp.step))
    )


def _declared(name: str, node: Node) -> onnx.ValueInfoProto:
    shape: Any = node.shape
    named = ["batch" if size == Size(1, 0) else None if isinstance(size, Size) else size for size in shape]
    return helper.make_tensor_value_info(name, _type(node.dtype), named)
