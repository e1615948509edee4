"""Any Graph comes through JSON as it went in, down to the types of its attributes."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from mlrun.graph import Constant, Graph, Node, Program
from mlrun.graph.wire import decode_program, encode_program

DTYPES = st.sampled_from(["float32", "float64", "int64", "bool"])
SHAPES, WORDS = hnp.array_shapes(min_dims=0, min_side=0, max_side=3), st.text(max_size=4)
PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | WORDS
ATTRIBUTES = st.recursive(
    PLAIN | hnp.arrays(DTYPES, SHAPES).map(Constant.of), lambda inner: st.lists(inner).map(tuple), max_leaves=4
)


@st.composite
def graphs(draw):
    nodes = []
    for index in range(draw(st.integers(1, 4))):
        inputs = draw(st.lists(st.integers(0, index - 1), max_size=3)) if index else ()
        attrs = tuple(draw(st.dictionaries(WORDS, ATTRIBUTES, max_size=2)).items())
        nodes.append(Node(draw(WORDS), tuple(inputs), attrs, draw(SHAPES), draw(DTYPES), draw(WORDS), draw(WORDS)))
    return Graph.of(nodes, {"last": len(nodes) - 1} | draw(st.dictionaries(WORDS, st.integers(0, len(nodes) - 1))))


@pytest.mark.parametrize("examples", [20, pytest.param(2_000, marks=pytest.mark.long)])
def test_a_program(examples):
    @settings(max_examples=examples)
    @given(graphs(), graphs(), st.integers(1, 2**40))
    def send(one, other, rows):
        program = Program("float32", ("model/w",), other, train={rows: one}, eval={1: other, rows + 1: one})
        received = decode_program(json.loads(json.dumps(encode_program(program))))
        assert received == program
        assert hash(received.update) == hash(other)
        assert repr(received) == repr(program)  # which tells 1 from 1.0 and True, and has the source lines

    send()
