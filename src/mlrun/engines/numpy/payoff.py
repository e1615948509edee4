"""Whether compiling a Program saves more time than it takes.

The answer follows from the Program and the run's length alone, never from the cache or a clock, so one config always
takes one path. The figures are seconds, fitted to the shipped models on one core.
"""

from mlrun.graph import Graph, Program

# What compiling takes: at all, and for each node of each Graph.
_START, _TRAIN_NODE, _OTHER_NODE = 0.1, 4e-3, 1e-3
_DISTINCT_NODES = 150  # beyond these, layers mostly repeat, and share their kernels
_REPEATED_NODE = 1e-3
# What it saves in a step: at all, for each node, for each element that one computes, and for each trained value.
_STEP, _NODE, _ELEMENT, _WEIGHT = 80e-6, 6e-6, 1e-9, 2e-9
# BLAS may be faster for a product whose operand is far larger than the cache, by this for each multiplication.
_LARGE_OPERAND, _LARGE_PRODUCT = 2**21, 2e-11
_FAST_STEP, _MULTIPLICATION = 3e-5, 1e-10  # what is left of a step, with its backward pass
_MARGIN = 1.5  # a run that would gain little keeps its quick start


def compiling_pays(program: Program, steps: int, microbatches: int) -> bool:
    """For this many steps in all, each of up to this many microbatches."""
    graph, update = program.train[max(program.train)], program.update
    nodes, others = len(graph.nodes), sum(len(each.nodes) for each in program.eval.values())
    distinct = min(nodes, _DISTINCT_NODES) * _TRAIN_NODE + microbatches * nodes * _REPEATED_NODE
    cost = _START + len(program.train) * distinct + others * _OTHER_NODE
    each = nodes * _NODE + _elements(graph) * _ELEMENT - multiplications(graph, _LARGE_OPERAND) * _LARGE_PRODUCT
    weights = sum(update.nodes[update.inputs[name]].size for name in program.trainable)
    return steps * (_STEP + weights * _WEIGHT + microbatches * each) > _MARGIN * cost


def step_seconds(program: Program) -> float:
    """Roughly how long a microbatch takes, compiled or in a stack."""
    graph = program.train[max(program.train)]
    return _FAST_STEP + _elements(graph) * _ELEMENT + multiplications(graph) * _MULTIPLICATION


def _elements(graph: Graph) -> int:
    return sum(node.size for node in graph.nodes if node.op not in ("input", "constant", "reshape", "transpose"))


def multiplications(graph: Graph, least: int = 0) -> int:
    """In the products of a forward pass whose second operand has at least this many elements in a matrix."""
    return sum(
        node.size * depth
        for node, depth in graph.products()
        if depth * node.shape[1 if node.op == "conv2d" else -1] >= least
    )
