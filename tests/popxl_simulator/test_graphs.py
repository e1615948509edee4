"""Subgraphs, loops, aliases and the order of execution."""

import numpy as np
import pytest

from popxl_simulator.harness import PopartError, evaluate, ops, popxl, stored


def by_value(x):
    x += 1


def by_reference(x: popxl.TensorByRef):
    x += 1


def postponed(x: "popxl.TensorByRef"):
    x += 1


def declared():
    by_value(popxl.graph_input((), popxl.int32, by_ref=True))


@pytest.mark.parametrize(("function", "gain"), [(by_value, 0), (by_reference, 1), (postponed, 0), (declared, 1)])
def test_a_change_reaches_the_caller_only_by_reference(function, gain):
    def build(called, repeated):
        graph = popxl.gir().create_graph(function, *([] if function is declared else [called]))
        assert ops.call(graph, called) == ()
        ops.repeat(graph, 5, repeated)
        return called, repeated

    assert evaluate(build, 0, 0) == [gain, 5 * gain]


def test_set_parent_input_modified():
    def build(x):
        ops.call_with_info(popxl.gir().create_graph(by_value, x), x).set_parent_input_modified(x)
        return x

    assert evaluate(build, 0) == 1


def test_inputs_are_the_arguments_in_signature_order_then_the_declared_ones(ir):
    class Layer(popxl.Module):
        def build(self, first, scale, pair, **rest):
            popxl.graph_input((), popxl.float32, "weight")

    x = popxl.variable(1.0)
    graph = ir.create_graph(Layer(), extra=x, pair=[x, x.spec], scale=2, first=x)
    assert list(graph.inputs_by_name) == ["first", "pair_0", "pair_1", "extra", "weight"]


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda ir, x, g: ir.create_graph(lambda: x + 1), ValueError, "not in the current graph"),
        (lambda ir, x, g: ir.create_graph(lambda: popxl.variable(1)), ValueError, "only in the main graph"),
        (lambda ir, x, g: ir.create_graph(lambda t: 1, x), ValueError, "must return"),
        (lambda ir, x, g: ir.create_graph(lambda ts: None, [x, 1]), TypeError, "mixes"),
        (lambda ir, x, g: ops.call(g), ValueError, "Not enough"),
        (lambda ir, x, g: ops.call(g, x, x), ValueError, "Too many"),
        (lambda ir, x, g: ops.call(g, x, inputs_dict={g.inputs[0]: x}), ValueError, "twice"),
        (lambda ir, x, g: ops.call(g, x.reshape((1,))), PopartError, "does not match"),
        (lambda ir, x, g: ops.repeat(ir.create_graph(lambda t: (t, -t), x), 2, x), ValueError, "2 outputs"),
        (lambda ir, x, g: ops.repeat(ir.create_graph(ops.flatten, x), 2, x), PopartError, "does not match"),
        (lambda ir, x, g: ops.repeat(ir.create_graph(ops.add, x, x), 2, x, x), PopartError, "twice"),
        (lambda ir, x, g: ops.conditional(x, g, g, [x], [x]), PopartError, "boolean"),
    ],
)
def test_refused(ir, build, error, message):
    x = popxl.variable(1.0)
    with pytest.raises(error, match=message):
        build(ir, x, ir.create_graph(ops.exp, x))


def test_ops_need_a_selected_graph():
    with pytest.raises(RuntimeError, match="No graph"):
        popxl.constant(1)


@pytest.mark.parametrize(("count", "expected"), [(0, [0, 1]), (1, [1, 2]), (6, [20, 33])])
def test_repeat_feeds_outputs_to_the_first_inputs(count, expected):
    def build(a, b, one):
        return ops.repeat(popxl.gir().create_graph(lambda a, b, c: (b, a + b + c), a, b, one), count, a, b, one)

    assert evaluate(build, 0, 1, 1) == expected


def test_aliases_share_storage_and_copies_do_not():
    def build(x):
        copy, column = x.T, ops.slice_(x.T_, 1, 2).flatten_()
        column += 10
        return x, copy, column

    x, copy, column = evaluate(build, [[1, 2], [3, 4]])
    assert (x.tolist(), copy.tolist(), column.tolist()) == ([[1, 12], [3, 14]], [[1, 3], [2, 4]], [12, 14])


def read_then_modify(x):
    stored(x * 2)
    x += 1


def modify_then_read_an_alias(x):
    alias = x.reshape_((2, 1))
    x += 1
    stored(alias)


def modify_in_a_call(x):
    ops.call(popxl.gir().create_graph(by_reference, x), x)
    stored(x)


def modify_inside_a_subgraph(x):
    ops.call(popxl.gir().create_graph(read_then_modify, x), x)


def store_then_load(x):
    buffer = popxl.remote_buffer(x.shape, x.dtype)
    ops.remote_store(buffer, 0, x)
    ops.remote_load(buffer, 0)


def load_twice(x):
    stream = popxl.h2d_stream((), x.dtype)
    ops.call(popxl.gir().create_graph(lambda: ops.host_load(stream)))
    ops.host_load(stream)


@pytest.mark.parametrize(
    "build",
    [
        read_then_modify,
        modify_then_read_an_alias,
        modify_in_a_call,
        modify_inside_a_subgraph,
        store_then_load,
        load_twice,
    ],
)
def test_order_must_be_fixed_where_it_matters(build):
    def compile_under(mode):
        with popxl.Ir().main_graph as graph, popxl.in_sequence(), popxl.in_sequence(mode):
            build(popxl.variable([1, 2]))
        return popxl.Session(graph.ir, "ipu_model")

    compile_under(True)
    for mode in (False, "pass"):
        with pytest.raises(PopartError, match="in no fixed order"):
            compile_under(mode)


def test_data_dependencies_and_disjoint_regions_need_no_sequence(ir):
    x, y = popxl.variable(2), popxl.variable([1, 2])
    squared_plus = stored(ops.add_(x, x * x))
    ops.add_(ops.slice_(y, 0, 1), popxl.constant(5))
    untouched = stored(ops.slice_(y, 1, 2))
    with popxl.Session(ir) as session:
        outputs = session.run()
    assert (outputs[squared_plus], outputs[untouched]) == (6, [2])


def test_in_sequence_stays_on_after_an_exception(ir):
    with pytest.raises(KeyError), popxl.in_sequence():
        raise KeyError
    x = popxl.variable(1)
    read_then_modify(x)
    with popxl.Session(ir) as session:
        session.run()
    assert session.get_tensor_data(x) == 2


def test_a_constant_cannot_be_modified():
    with pytest.raises(PopartError, match="modifies the constant"):
        evaluate(lambda: ops.relu_(popxl.constant(1.0)))


def test_init_starts_afresh_on_every_call():
    def build():
        graph = popxl.gir().create_graph(lambda: ops.increment_mod_(ops.init((), popxl.int32), 5, 3))
        return [*ops.call(graph), *ops.call(graph), ops.init((), popxl.float32, init_type="undef")]

    np.testing.assert_equal(evaluate(build), [2, 2, np.nan])


def test_a_tensor_must_be_copied_to_another_ipu(ir):
    x = popxl.variable(1.0) + 1
    with popxl.ipu(1):
        with pytest.raises(ValueError, match="ipu_copy"):
            ops.exp(x)
        doubled = stored(ops.ipu_copy(x, 1) * 2)
    with pytest.raises(ValueError, match="needs 2"):
        popxl.Session(ir, "cpu")
    with popxl.Session(ir, "ipu_hw") as session:
        assert session.run()[doubled] == 4
