"""One ONNX model for a run or an ensemble, with any calibration, and what mlrun gives for the same inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import compose, helper

from mlrun.checks.progress import quietly
from mlrun.data.dataset import nest
from mlrun.data.listing import shown
from mlrun.errors import InputError
from mlrun.graph import Arrays
from mlrun.inference.ensemble import Ensemble
from mlrun.inference.onnx_answers import Reader
from mlrun.tasks.portable.onnx_graph import Builder
from mlrun.training.scores import main_output

Check = tuple[Arrays, Arrays]  # some inputs, and the outputs that they should give
_CHECKED_ROWS = (1, 4)  # sizes that were not traced
_CHECKED_TABLE_ROWS = (1, 64)
_OWN = "mlrun/"  # begins the names of values that are neither inputs nor outputs


def plain_model(model: Ensemble) -> tuple[onnx.ModelProto, list[Check]]:
    """From the first member's `x` to its kind of output."""
    first, head = model.predictors[0], model.heads[0]
    inputs = [first.random_inputs(rows) for rows in _CHECKED_ROWS]
    if model.is_single and not head.calibration and not head.levels:
        return first.to_onnx(), [(x, first.outputs(x)) for x in inputs]
    joined, scalings = _Joined(model), [_rescaling(model, place) for place in range(len(model.members))]
    b, declared = joined.b, list(joined.models[0].graph.input)
    for place, scaling in enumerate(scalings):
        fed = {each.name: each.name for each in declared}
        if scaling:
            fed["x"] = b("Add", b("Mul", "x", b.constant(scaling[0])), b.constant(scaling[1]))
        joined.add(place, fed)
    checks = []
    for x in inputs:
        rescaled = [{"x": (x["x"] * each[0] + each[1]).astype(np.float32)} if each else x for each in scalings]
        outputs = [predictor(each) for predictor, each in zip(model.predictors, rescaled, strict=True)]
        checks.append((x, {"prediction": model.mean(outputs, None, weighted=False)}))
    parts = [reader.calibrated() for reader in joined.readers()]
    return joined.finish(declared, {"prediction": b("Concat", *parts, axis=-1)}, checks[0][1]), checks


def shares_inputs(model: Ensemble) -> bool:
    """Whether one `x` can feed all the members, although each fold has fitted its own preprocessing."""
    rescalable = model.first.data_kind in ("images", "standardise")
    return rescalable or all(member.preprocessing == model.first.preprocessing for member in model.members)


def _rescaling(model: Ensemble, place: int) -> tuple[np.ndarray, np.ndarray] | None:
    """The factor and the offset that turn the first member's pixels into this one's, unless they are the same."""
    first, own = model.first.preprocessing, model.members[place].preprocessing
    if first == own:
        return None
    shape = (-1, 1, 1) if np.ndim(own["std"]) else ()
    (mean, std), (own_mean, own_std) = (
        [np.reshape(each[key], shape) for key in ("mean", "std")] for each in (first, own)
    )
    return std / own_std, (mean - own_mean) / own_std


def raw_model(model: Ensemble, threshold: float | None) -> tuple[onnx.ModelProto, list[Check]]:
    """From a table's own columns to the answers."""
    # Here, since pyarrow is slow to import.
    from mlrun.inference.onnx_columns import as_table, declared, prepared, raw_columns, sample_table

    columns, joined, checks = raw_columns(model), _Joined(model), []
    for place, member in enumerate(model.members):
        joined.add(place, {"x": prepared(joined.b, member.preprocessing)})
    for rows in _CHECKED_TABLE_ROWS:
        table = sample_table(columns, rows)
        with quietly():
            output = np.concatenate([each for each, _ in model.outputs(as_table(table, columns))])
        found = zip(model.heads, model.answers(output, threshold), strict=True)
        answers = [each._asdict() | {"prediction": head.labelled(each), "values": None} for head, each in found]
        checks.append((table, _by_output_name(model, answers)))
    outputs = _by_output_name(model, [reader.answers(threshold) for reader in joined.readers()])
    if taken := next((name for name in columns if name in outputs or name.startswith(_OWN)), None):
        raise InputError(f"The ONNX model has its own value named {shown(taken)}. Rename that column, and train again.")
    return joined.finish(list(map(declared, columns.values())), outputs, checks[0][1]), checks


def _by_output_name(model: Ensemble, answers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    return {
        f"{name}_{head.names[0]}" if len(answers) > 1 else name: value
        for head, found in zip(model.heads, answers, strict=True)
        for name, value in found.items()
        if value is not None
    }


class _Joined:
    """The members' own ONNX models, side by side in one graph."""

    def __init__(self, model: Ensemble) -> None:
        self._model, first = model, model.predictors[0]
        self.b, self.models = Builder(_OWN), [each.to_onnx() for each in model.predictors]
        x = first.random_inputs(2)
        self._like, names = first(x), first.outputs(x)
        self._main = main_output(nest("prediction", {name: name for name in names}))
        self._outputs: list[str] = []

    def add(self, place: int, inputs: Mapping[str, str]) -> None:
        """`inputs` has the value that feeds each of the member's own."""
        prefix = f"{_OWN}{place}/"
        graph = compose.add_prefix_graph(self.models[place].graph, prefix)
        for each in graph.input:
            self.b.nodes.append(helper.make_node("Identity", [inputs[each.name.removeprefix(prefix)]], [each.name]))
        self.b.nodes += graph.node
        self.b.initializers += graph.initializer
        self._outputs.append(self.b.cast(prefix + self._main, "float32"))

    def readers(self) -> list[Reader]:
        return [
            Reader(self.b, head, list(zip(alike, self._outputs, strict=True)), self._like)
            for head, alike in zip(self._model.heads, zip(*self._model.member_heads, strict=True), strict=True)
        ]

    def finish(self, inputs: Sequence[Any], outputs: Mapping[str, str], like: Arrays) -> onnx.ModelProto:
        """`like` has an example of each output."""
        b, first = self.b, self.models[0]
        b.nodes += [helper.make_node("Identity", [value], [name]) for name, value in outputs.items()]
        types = {"f": onnx.TensorProto.FLOAT, "i": onnx.TensorProto.INT64, "U": onnx.TensorProto.STRING}
        rows = inputs[0].type.tensor_type.shape.dim[0].dim_param
        results = [
            helper.make_tensor_value_info(name, types[like[name].dtype.kind], [rows, *like[name].shape[1:]])
            for name in outputs
        ]
        graph = helper.make_graph(b.nodes, "mlrun", inputs, results, b.initializers)
        opsets = list(first.opset_import)
        if any(node.domain == "ai.onnx.ml" for node in b.nodes):
            opsets.append(helper.make_opsetid("ai.onnx.ml", 2))
        return helper.make_model(graph, opset_imports=opsets, ir_version=first.ir_version, functions=first.functions)
