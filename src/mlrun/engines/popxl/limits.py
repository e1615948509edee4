"""What an IPU cannot do, found on the host: in a Program before it is compiled, and in each batch."""

import numpy as np

from mlrun.autograd.primitives import PRIMITIVES
from mlrun.engines.popxl.rounds import carrier, is_state
from mlrun.errors import InputError
from mlrun.graph import Arrays, Graph, Node, Program

_INT32 = np.iinfo(np.int32)
_WRAPPING = ("neg", "add", "sub", "mul", "matmul", "linear")


def check_program(program: Program) -> None:
    if program.dtype != "float32":
        raise InputError(
            f"dtype is {program.dtype}, but an IPU has no 64-bit types. Use dtype=float32 or engine=numpy."
        )
    for graph in (*program.train.values(), *program.eval.values(), *program.predict.values(), program.update):
        for node in graph.nodes:
            if problem := _problem(node):
                place = f" at {node.line}" * bool(node.line and node.op != "input")
                raise InputError(f"The popxl engine cannot run {_name(node)}{place}: {problem}, or use engine=numpy.")


def _name(node: Node) -> str:
    return {"input": "the input {name}", "custom": "the custom op {name}"}.get(node.op, node.op).format(**node.options)


def _problem(node: Node) -> str | None:
    dtype = np.dtype(node.dtype)
    if node.op == "custom":
        return "a Function is NumPy code. Write it with Tensor operations"
    if dtype.kind not in "biu" and dtype != np.float32:
        return f"it is {dtype}, and this engine computes in float32. Convert it"
    if dtype.kind in "iu" and node.op in _WRAPPING and (dtype.kind == "u" or dtype.itemsize < 4):
        return f"{dtype} arithmetic wraps around, and this engine's whole numbers are int32. Convert the operands first"
    if not node.size:
        return f"its shape {node.shape} is empty, which popxl does not allow. Leave it out"
    if node.op == "constant" and not _fits(node.options["value"].array):
        return "it holds whole numbers beyond int32, and an IPU has no 64-bit types. Use smaller ones"
    return None


def _fits(array: np.ndarray) -> bool:
    if array.dtype.kind not in "iu" or not array.size or np.can_cast(array.dtype, np.int32):
        return True
    return _INT32.min <= int(array.min()) and int(array.max()) <= _INT32.max


def narrowed(name: str, array: np.ndarray) -> np.ndarray:
    """The array in the type that the device holds it in."""
    if not _fits(array):
        raise InputError(f"{name} holds whole numbers beyond int32, and an IPU has no 64-bit types. Use engine=numpy.")
    return np.asarray(array, carrier(array.dtype.name))


class IndexCheck:
    """popxl's gather does not check its indices, so the host does.

    Those that follow from the batch are worked out before the call. The rest are further outputs of `graph`.
    """

    def __init__(self, graph: Graph) -> None:
        nodes, known = graph.nodes, set[int]()
        for index, node in enumerate(nodes):
            if known.issuperset(node.inputs) and not (node.op == "input" and is_state(node.options["name"])):
                known.add(index)
        lookups = {f"index/{number}": node for number, node in enumerate(nodes) if node.op in ("take", "gather")}
        self._axes = {name: (node, nodes[node.inputs[0]].shape[node.options["axis"]]) for name, node in lookups.items()}
        indices = {name: node.inputs[1] for name, node in lookups.items()}
        self._from_batch = Graph.of(nodes, {name: index for name, index in indices.items() if index in known})
        self.graph = Graph(nodes, (*graph.outputs, *(pair for pair in indices.items() if pair[1] not in known)))

    def before(self, batch: Arrays) -> None:
        values: list[np.ndarray] = []
        for node in self._from_batch.nodes:
            if node.op in ("input", "constant"):
                values.append(batch[node.options["name"]] if node.op == "input" else node.options["value"].array)
            else:
                values.append(PRIMITIVES[node.op].run([values[each] for each in node.inputs], node.options)[0])
        for name, index in self._from_batch.outputs:
            self._check(name, values[index])

    def after(self, outputs: Arrays) -> Arrays:
        """The original Graph's outputs."""
        for name in filter(outputs.__contains__, self._axes):
            self._check(name, outputs.pop(name))
        return outputs

    def _check(self, name: str, indices: np.ndarray) -> None:
        node, size = self._axes[name]
        low, high = int(indices.min()), int(indices.max())
        if low < 0 or high >= size:
            raise IndexError(
                f"index {low if low < 0 else high} is out of range{node.module and ' in '}{node.module}: "
                f"class numbers and embedding indices here run from 0 to {size - 1}"
            )
