"""Mixed precision, as a rewrite of a Graph. Its inputs and outputs stay float32, and so do the weights."""

import dataclasses

from mlrun.graph import Graph, Node

PRODUCTS = ("matmul", "linear", "conv2d")
# These stay in float16 if all their operands are. Sums, exponentials and norms go back to float32, as under autocast.
_FOLLOWING = (
    *("relu", "gelu", "tanh", "neg", "abs", "add", "sub", "mul", "detach"),
    *("reshape", "transpose", "slice", "concat", "max_pool2d"),
)


def mixed(graph: Graph) -> Graph:
    """With matrix products and convolutions in float16."""
    nodes: list[Node] = []
    moved: list[int] = []
    casts: dict[tuple[int, str], int] = {}

    def converted(index: int, dtype: str) -> int:
        node = nodes[index]
        if node.dtype == dtype or not node.dtype.startswith("float"):
            return index
        if (index, dtype) not in casts:
            casts[index, dtype] = len(nodes)
            nodes.append(Node("cast", (index,), (("dtype", dtype),), node.shape, dtype, node.module, node.line))
        return casts[index, dtype]

    for node in graph.nodes:
        half = _is_half(node, [nodes[moved[each]] for each in node.inputs])
        inputs = tuple(converted(moved[each], "float16" if half else "float32") for each in node.inputs)
        moved.append(len(nodes))
        nodes.append(dataclasses.replace(node, inputs=inputs, dtype="float16" if half else node.dtype))
    outputs = tuple((name, converted(moved[index], "float32")) for name, index in graph.outputs)
    return Graph(tuple(nodes), outputs)


def _is_half(node: Node, operands: list[Node]) -> bool:
    if node.op == "max_pool2d" and any(node.options["padding"]):  # the padding is -inf, which is kept out of float16
        return False
    if node.op in _FOLLOWING:
        return all(each.dtype == "float16" for each in operands)
    return node.op in PRODUCTS and node.dtype == "float32"
