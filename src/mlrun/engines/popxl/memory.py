"""The least on-chip memory that a training step needs, worked out from the Program before anything is compiled."""

import math

from mlrun.engines.popxl.precision import PRODUCTS
from mlrun.engines.popxl.rounds import Layout, input_nodes, is_state
from mlrun.errors import InputError
from mlrun.graph import Graph, Node, Program

IPU_BYTES = 900 * 10**6
# The ops whose gradient needs their result, or a tensor of its size; and those that need their operand.
_KEEP_RESULT = ("relu", "exp", "tanh", "sqrt", "sigmoid", "log_softmax", "batch_norm", "layer_norm")
_KEEP_OPERAND = ("gelu", "log", "sin", "cos", "pow", "abs", "max_pool2d")


def training_bytes(program: Program, layout: Layout, accumulates: bool) -> tuple[int, int]:
    """For one replica: the most that is live at once, and the activations kept for the backward pass.

    It counts only tensors that must be live together, so a program that exceeds the chip by this count cannot run.
    """
    graph = program.train[max(program.train)]
    state = {name: node for name, node in (input_nodes(graph) | input_nodes(program.update)).items() if is_state(name)}
    trained = [state[name] for name in program.trainable]

    def share(node: Node) -> int:
        return 4 * math.ceil(node.size / (layout.group_size if layout.shards(node.shape, node.dtype) else 1))

    variables = [*state.values(), *(trained if accumulates else ())]
    resident = sum(share(node) for node in variables if not layout.offloads(node.shape))
    weights, activations = _kept_for_backward(graph, program, layout)
    gradients = sum(4 * node.size for node in trained)
    # An update has two temporaries of its parameter's size. A remote one has had to load the old value too.
    updating = max((share(node) * (3 if layout.offloads(node.shape) else 2) for node in trained), default=0)
    return resident + max(weights + activations, gradients, updating), activations


def _kept_for_backward(graph: Graph, program: Program, layout: Layout) -> tuple[int, int]:
    """The bytes of weights' copies and of activations."""
    path, kept = graph.gradient_path("objective", program.trainable), set[int]()
    for index in path:
        node = graph.nodes[index]
        if node.op in (*PRODUCTS, "mul"):  # each factor, for the other's gradient
            pair = node.inputs[:2]
            kept.update(one for one, other in (pair, pair[::-1]) if other in path)
        elif node.op in _KEEP_RESULT:
            kept.add(index)
        elif node.op in _KEEP_OPERAND:
            kept.add(node.inputs[0])
    weights = activations = 0
    for index in kept:
        node = graph.nodes[index]
        size = node.size * (2 if node.dtype == "float16" else 4)
        source = graph.nodes[node.inputs[0]] if node.op == "cast" else node
        if source.op != "input" or not is_state(source.options["name"]):
            activations += size
        elif source is not node or layout.shards(node.shape, node.dtype) or layout.offloads(node.shape):
            weights += size
    return weights, activations


def require_fit(program: Program, layout: Layout, accumulates: bool = False) -> None:
    if not program.train:
        return
    needed, activations = training_bytes(program, layout, accumulates)
    if not layout.remote:  # scoring shards nothing
        weights = [node for name, node in input_nodes(program.train[max(program.train)]).items() if is_state(name)]
        needed = max(needed, sum(4 * node.size for node in weights))
    if needed <= IPU_BYTES:
        return
    fixes = []
    if not layout.shard:
        fixes.append("engine.shard=true divides the weights and optimizer state among engine.replicas")
    if not layout.remote:
        fixes.append("engine.remote=true keeps the weights and optimizer state in streaming memory")
    if activations > needed / 10:
        fixes.append(f"a lower trainer.microbatch_size shrinks the {activations / 1e6:,.0f} MB of activations")
    if not fixes:
        fixes.append(
            "even with engine.shard and engine.remote, each replica holds all the gradients. "
            "Use a smaller model, freeze part of it, or use engine=torch"
        )
    raise InputError(
        f"This model needs at least {needed / 1e6:,.0f} MB on each IPU, which has {IPU_BYTES // 10**6} MB:"
        + "".join(f"\n  {fix}." for fix in fixes)
    )
