"""A Program's Graphs as assignments to named arrays: a training step, a gradient, or a forward pass."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from mlrun.compiler.decoding import decoded
from mlrun.compiler.fusion import Assignments
from mlrun.compiler.images import KERNEL_ORDER
from mlrun.compiler.routine import SOUND, WHOLE
from mlrun.compiler.rules import RULES
from mlrun.compiler.values import Shape, Value, array, fill, where
from mlrun.graph import Graph, Node, Program, UpdateProgram

INDEX = "index/"  # then a size and a number: outputs with the worst index into an axis of that size
_DTYPES = ("float32", "float64", "bool", *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)))
_WEIGHT_ORDERS = {"linear": (1, 0), "conv2d": KERNEL_ORDER}

Values = dict[str, Value]


def uncovered(program: Program) -> str | None:
    """What keeps the Program from being compiled, if anything does."""
    for graph in (*program.train.values(), *program.eval.values(), program.update):
        for node in graph.nodes:
            if node.op not in RULES and node.op not in ("input", "constant"):
                return f"the Function {node.options['name']}" if node.custom else f"the op {node.op}"
            if node.dtype not in _DTYPES:
                return f"values of {node.dtype}"
            if not node.size:
                return "an empty Tensor"
    return None


def memory_orders(program: Program) -> dict[str, Shape]:
    """For the State that is not kept in C's order: weights have their outputs innermost, and so do their slots."""
    orders, shapes = {}, {name: program.update.nodes[index].shape for name, index in program.update.inputs.items()}
    for graph in program.train.values():
        for node in (node for node in graph.nodes if node.op in _WEIGHT_ORDERS):
            weight = graph.nodes[node.inputs[1]]
            if weight.op == "input" and weight.options["name"].startswith("model/"):
                orders[_parameter(weight.options["name"]), weight.shape] = _WEIGHT_ORDERS[node.op]
    return {
        name: orders[_parameter(name), shape]
        for name, shape in shapes.items()
        if _is_state(name) and (_parameter(name), shape) in orders
    }


def _is_state(name: str) -> bool:
    return name.startswith(("model/", "optimizer/"))


def _parameter(name: str) -> str:
    return name.split("/", 2 if name.startswith("optimizer/") else 1)[-1]


class Lowering:
    """Each is used once. `orders` is how the State lies in memory, and `given` names the arrays of a microbatch."""

    def __init__(self, program: UpdateProgram, orders: Mapping[str, Shape], given: Collection[str]) -> None:
        self._program, self._orders, self._given = program, orders, given
        self._arrays: dict[Any, Value] = {}
        self._indices: dict[tuple[Value, int], None] = {}  # each with the size of its axis

    def forward(self, graph: Graph, renamed: Mapping[str, str]) -> list[Assignments]:
        """`renamed` says which State stands for each weight."""
        inputs = {name: graph.nodes[index] for name, index in graph.inputs.items() if name in renamed}
        weights = {name: self._state(renamed[name], node) for name, node in inputs.items()}
        return self._outputs([_results(graph, self._evaluate(graph, weights, 0))], {})

    def gradients(self, graph: Graph) -> list[Assignments]:
        values = self._evaluate(graph, {}, 0)
        grads = {f"grad/{name}": grad for name, grad in self._backward(graph, values).items()}
        return self._outputs([_results(graph, values)], grads)

    def step(self, graphs: Sequence[Graph]) -> list[Assignments]:
        """Over microbatches with these Graphs, as `NumpySession.train` takes it."""
        program, outputs, grads, carried = self._program, list[Values](), Values(), Values()
        for number, graph in enumerate(graphs):
            values = self._evaluate(graph, carried, number)
            outputs.append(_results(graph, values))
            for name, grad in self._backward(graph, values).items():
                grads[name] = (grads[name] + grad).stored() if name in grads else grad
            carried = {name: outputs[-1][name] for name in program.carried}
        totals = {name: _total(each[name] for each in outputs) for name in outputs[0] if not _by_row(name)}
        if "divisor" in totals:
            grads = {name: grad / where(totals["divisor"] > 0, totals["divisor"], 1) for name, grad in grads.items()}
        given = {f"grad/{name}": grad for name, grad in grads.items()}
        for name, total in totals.items():
            mean = total / len(graphs) if len(graphs) > 1 and total.dtype.startswith("float") else outputs[0][name]
            given[f"written/{name}"] = carried.get(name, mean)
        given |= {"objective": totals["objective"], "active": self._indices_fit()}
        results = _results(program.update, self._evaluate(program.update, given, WHOLE))
        by_row = [{name: value for name, value in each.items() if _by_row(name)} for each in outputs]
        reports = {name: value for name, value in results.items() if not _is_state(name)}
        return [*self._outputs(by_row, reports), *self._new_state(results)]

    def _evaluate(self, graph: Graph, given: Values, number: int) -> list[Value]:
        values: list[Value] = []
        for node in graph.nodes:
            args, options = [values[each] for each in node.inputs], node.options
            if node.op == "input":
                value = given.get(options["name"]) or self._input(options["name"], node, number)
            elif node.op == "constant":
                constant = options["value"]
                value = fill(node.shape, node.dtype, constant.raw) if node.size == 1 else self._array(constant, node)
            else:
                value = RULES[node.op].forward(*args, **options)
            if node.op in ("take", "gather"):
                self._indices[args[1], args[0].shape[options["axis"]]] = None
            assert (value.shape, value.dtype) == (node.shape, node.dtype), node
            values.append(value)
        return values

    def _backward(self, graph: Graph, values: Sequence[Value]) -> Values:
        wanted = self._program.trainable
        path, root = graph.gradient_path("objective", wanted), dict(graph.outputs)["objective"]
        grads = {root: fill(values[root].shape, values[root].dtype, 1)}
        for index in sorted(path, reverse=True):
            node = graph.nodes[index]
            args = [values[each] for each in node.inputs]
            for place, source in enumerate(node.inputs):
                if source in path and (backward := RULES[node.op].backward):
                    grad = _sum_to(backward(place, grads[index], values[index], *args, **node.options), args[place])
                    grads[source] = grads[source] + grad if source in grads else grad
        update = self._program.update
        likes = {name: update.nodes[update.inputs[f"grad/{name}"]] for name in wanted}
        return {name: grads.get(graph.inputs.get(name, -1)) or fill(x.shape, x.dtype, 0) for name, x in likes.items()}

    def _input(self, name: str, node: Node, number: int) -> Value:
        if _is_state(name):
            return self._state(name, node)
        return decoded(name, node, self._given, lambda name, shape, dtype: array(("in", (number, name)), shape, dtype))

    def _state(self, name: str, like: Any) -> Value:
        return self._array(("state", name), like, self._orders.get(name))

    def _array(self, name: Any, like: Any, order: Shape | None = None) -> Value:
        if name not in self._arrays:
            self._arrays[name] = array(name, like.shape, like.dtype, order)
        return self._arrays[name]

    def _indices_fit(self) -> Value:
        fits = [_worst(index) < size for index, size in self._indices]
        return functools.reduce(Value.__and__, fits, fill((), "bool", True))

    def _outputs(self, by_microbatch: Sequence[Values], whole: Values) -> list[Assignments]:
        numbered, fit = (*enumerate(by_microbatch), (WHOLE, whole)), self._indices_fit()
        outputs = {(number, name): value for number, each in numbered for name, value in each.items()}
        outputs[SOUND] = fit & whole["finite"] if "finite" in whole else fit
        for number, (index, size) in enumerate(self._indices):
            outputs[WHOLE, f"{INDEX}{size}/{number}"] = _worst(index).to("int64")
        return _grouped((self._array(("out", place), value), value, place[0]) for place, value in outputs.items())

    def _new_state(self, results: Values) -> list[Assignments]:
        changed = {name: value for name, value in results.items() if _is_state(name)}
        return _grouped((self._state(name, value), value, _parameter(name)) for name, value in changed.items())


def _results(graph: Graph, values: Sequence[Value]) -> Values:
    return {name: values[index] for name, index in graph.outputs}


def _worst(index: Value) -> Value:
    """The largest without a sign, which is a negative one if there is any."""
    return index.to("uint64").max(range(len(index.shape))).reshape()


def _by_row(name: str) -> bool:
    """Whether this output of a train Graph is for the host, and not for the update."""
    return name not in ("objective", "divisor") and not _is_state(name)


def _total(values: Iterable[Value]) -> Value:
    return functools.reduce(Value.__add__, values)


def _sum_to(grad: Value, like: Value) -> Value:
    extra = len(grad.shape) - len(like.shape)
    axes = [*range(extra), *(extra + axis for axis, size in enumerate(like.shape) if size == 1)]
    return grad.sum(axes).reshape(*like.shape)


def _grouped(assignments: Iterable[tuple[Value, Value, Any]]) -> list[Assignments]:
    """Those of one key and layout share a loop, as a weight does with its slots."""
    groups: dict[Any, dict[Value, Value]] = {}
    for target, value, key in assignments:
        groups.setdefault((key, target.shape, target.strides), {})[target] = value
    return list(groups.values())
