"""Graphs and their wire format."""

import ast
import json
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra import numpy as hnp

import mlrun.graph
from mlrun.graph import Constant, Graph, Node, Program
from mlrun.graph.wire import decode_graph, decode_program, encode_graph, encode_program


def node(op, *inputs, dtype="float32", **attrs):
    return Node(op, inputs, tuple(attrs.items()), (2,), dtype, module="layers.0", line="model.py, line 3")


NODES = [
    node("input", name="w"),
    node("input", name="unused"),
    node("input", name="x"),
    node("less", 0, 2, dtype="bool"),
    node("exp", 2),
    node("where", 3, 0, 4),
    node("slice", 0, bounds=((0, 2, 1),)),
    node("log", 1),
]
GRAPH = Graph.of(NODES, {"loss": 5, "extra": 6})
PROGRAM = Program("float32", ("model/w",), GRAPH, train={2: GRAPH, 1: Graph((), ())}, eval={2: GRAPH})


def through_json(document):
    return json.loads(json.dumps(document, allow_nan=False))


def test_unneeded_nodes_are_dropped_and_the_rest_renumbered():
    assert [each.inputs for each in GRAPH.nodes] == [(), (), (0, 1), (1,), (2, 0, 3), (0,)]
    assert (GRAPH.inputs, GRAPH.outputs) == ({"w": 0, "x": 1}, (("loss", 4), ("extra", 5)))


@pytest.mark.parametrize(
    ("output", "inputs", "path"),
    [("loss", ["w"], {0, 4}), ("loss", ["x", "w"], {0, 1, 3, 4}), ("extra", ["x"], set()), ("loss", ["unused"], set())],
)
def test_gradient_path(output, inputs, path):
    assert GRAPH.gradient_path(output, inputs) == path


@given(
    hnp.arrays(
        hnp.floating_dtypes() | hnp.integer_dtypes() | hnp.boolean_dtypes(),
        hnp.array_shapes(min_dims=0, min_side=0, max_side=3),
    )
)
def test_any_constant_survives_json(array):
    graph = Graph.of([node("constant", value=Constant.of(array.T))], {"out": 0})
    received = decode_graph(through_json(encode_graph(graph)))
    assert (received, hash(received)) == (graph, hash(graph))
    np.testing.assert_array_equal(
        received.nodes[0].options["value"].array, array.T.astype(array.dtype.name), strict=True
    )


def test_a_program_survives_json_with_its_source_lines():
    received = decode_program(through_json(encode_program(PROGRAM)))
    assert received == PROGRAM
    assert [vars(each) for each in received.update.nodes] == [vars(each) for each in GRAPH.nodes]


@pytest.mark.parametrize("path", sorted(Path(mlrun.graph.__file__).parent.glob("*.py")), ids=lambda path: path.name)
def test_the_package_needs_only_python_3_8_syntax_and_numpy(path):
    statements = list(ast.walk(ast.parse(path.read_text(), feature_version=(3, 8))))
    modules = [each.module for each in statements if isinstance(each, ast.ImportFrom)]
    modules += [alias.name for each in statements if isinstance(each, ast.Import) for alias in each.names]
    assert {name for name in modules if not name.startswith("mlrun.graph")} <= {"numpy", *sys.stdlib_module_names}
