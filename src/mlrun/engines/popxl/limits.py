"""What an IPU cannot do, found on the host: in a Program before it is compiled, and in each batch."""

import numpy as np

from mlrun.autograd.primitives import PRIMITIVES
from mlrun.engines.popxl.rounds import Task, carrier, is_state, tasks_of
from mlrun.errors import InputError
from mlrun.graph import Arrays, Graph, Node, Program

_INT32 = np.iinfo(np.int32)
_WRAPPING = ("neg", "add", "sub", "mul", "matmul", "linear")


def check_program(program: Program) -> None:
    if program.tier != "portable" or program.opaque is not None:
        raise InputError(
            f"The popxl engine runs only a traced mlrun.nn.Module, and this model is of the {program.tier} tier. "
            "Use engine=torch."
        )
    if program.dtype != "float32":
        raise InputError(
            f"dtype is {program.dtype}, but an IPU has no 64-bit types. Use dtype=float32 or engine=numpy."
        )
    for graph in (*(task.graph for task in tasks_of(program)), program.update):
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
    """popxl's gather does not check its indices, so those that follow from the batch alone are worked out here."""

    def __init__(self, task: Task) -> None:
        nodes, known = task.graph.nodes, set[int]()
        for index, node in enumerate(nodes):
            if known.issuperset(node.inputs) and not (node.op == "input" and is_state(node.options["name"])):
                known.add(index)
        lookups = [node for node in nodes if node.op in ("take", "gather") and node.inputs[1] in known]
        self._lookups = [(node, nodes[node.inputs[0]].shape[node.options["axis"]]) for node in lookups]
        self._graph = Graph.of(nodes, {str(number): node.inputs[1] for number, node in enumerate(lookups)})

    def __call__(self, batch: Arrays) -> None:
        values: list[np.ndarray] = []
        for node in self._graph.nodes:
            if node.op in ("input", "constant"):
                values.append(batch[node.options["name"]] if node.op == "input" else node.options["value"].array)
            else:
                values.append(PRIMITIVES[node.op].run([values[each] for each in node.inputs], node.options)[0])
        for (node, size), (_, index) in zip(self._lookups, self._graph.outputs, strict=True):
            low, high = int(values[index].min()), int(values[index].max())
            if low < 0 or high >= size:
                raise IndexError(
                    f"index {low if low < 0 else high} is out of range{node.module and ' in '}{node.module}: "
                    f"class numbers and embedding indices here run from 0 to {size - 1}"
                )
