"""Groupings, collectives, and sharded and remote variables."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from popxl_simulator.harness import PopartError, counters, evaluate, fed, normal, ops, popxl, with_gradients

collectives = ops.collectives
LAYOUTS = st.sampled_from([(stride, size) for stride in (1, 2, 4) for size in (1, 2, 4, 8) if stride * size <= 8])
ROWS = np.array([[1, 2, 3], [10, 20, 30]], np.float32)


def peers(replica, stride, size):
    first = replica - (replica // stride % size) * stride
    return list(range(first, first + size * stride, stride))


def run_once(ir):
    with popxl.Session(ir, "ipu_model") as session:
        session.run()
    return session


def test_groupings():
    ir = popxl.Ir(4)
    assert ir.replica_grouping(1, 2).assignment == [0, 0, 1, 1]
    assert ir.replica_grouping(2).assignment == [0, 1, 0, 1]
    assert ir.replica_grouping(2, 1).stride == 1
    assert ir.replica_grouping(1, 2).transpose() == ir.replica_grouping(2, 2)
    assert popxl.Ir(8).replica_grouping(2, 2).transpose().assignment == [0, 0, 1, 1, 0, 0, 1, 1]
    for stride, size in [(3, 1), (1, 3), (2, 4), (1, 0), (0, 1)]:
        with pytest.raises(ValueError):
            ir.replica_grouping(stride, size)
    for assignment in ([0, 0, 0, 1], [1, 1, 0, 0], [0, 1]):
        with pytest.raises(ValueError):
            ir.replica_grouping_from_assignments(assignment)


def test_an_irregular_grouping_serves_variables_but_not_collectives():
    def build():
        group = popxl.gir().replica_grouping_from_assignments([0, 1, 1, 0])
        x = popxl.variable([5, 7], replica_grouping=group)
        with pytest.raises(NotImplementedError):
            collectives.replicated_all_reduce(x, group=group)
        return x

    assert evaluate(build, replicas=4).tolist() == [5, 7, 7, 5]


def test_the_replication_factor_comes_before_groupings(ir):
    ops.negate(popxl.variable(1))
    ir.replication_factor = 2
    with pytest.raises(PopartError, match="before the replication factor"):
        popxl.Session(ir, "ipu_model")


@given(LAYOUTS, st.integers(1, 9))
def test_collectives_stay_inside_their_groups(layout, length):
    data = np.arange(8 * length, dtype=np.int32).reshape(8, length) ** 2

    def build(x):
        group = popxl.gir().replica_grouping(*layout)
        shard = collectives.replicated_reduce_scatter(x, "add", group, True)
        return [
            collectives.replicated_reduce_scatter(x, "add", group),
            collectives.replicated_all_gather(shard, group=group),
            collectives.replicated_all_gather(x, group=group, output_shape="new_axis"),
            collectives.replicated_all_reduce(x, group=group),
        ]

    scattered, regathered, stacked, reduced = evaluate(build, data, replicas=8)
    for replica in range(8):
        members = peers(replica, *layout)
        total = data[members].sum(0).tolist()
        assert reduced[replica].tolist() == regathered[replica].tolist() == total
        assert scattered[members].ravel().tolist() == total + [0] * (-length % layout[1])
        assert stacked[replica].tolist() == data[members].tolist()


@pytest.mark.parametrize(
    ("op", "expected"),
    [("mean", 5.5), ("mul", 5.5), ("min", 1), ("max", 10), ("square_add", 101), ("and", 1), ("or", 1)],
)
def test_reduction_ops(op, expected):
    result, x = evaluate(lambda x: [collectives.replicated_all_reduce_(x, op), x], ROWS[:, 0], replicas=2)
    assert result.tolist() == x.tolist() == [expected] * 2


def test_gather_and_slice_along_an_axis():
    data = normal(2, 3, 2)

    def build(x):
        whole = collectives.replicated_all_gather(x, 1)
        return whole, collectives.replicated_slice(whole, 1)

    whole, own = evaluate(build, data, replicas=2)
    np.testing.assert_array_equal(whole[1], np.concatenate(data, 1))
    np.testing.assert_array_equal(own, data)


def test_the_gradient_of_all_gather_is_a_slice_with_no_sum():
    _, gradient = with_gradients(collectives.replicated_all_gather, ROWS, upstream=lambda _: np.arange(6), replicas=2)
    assert gradient.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_the_gradient_of_a_sharded_slice_is_gathered():
    def build(x):
        graph = popxl.gir().create_graph(collectives.replica_sharded_slice, x)
        return ops.call(popxl.transforms.autodiff(graph).graph, ops.call(graph, x))[0]

    assert evaluate(build, ROWS, replicas=2).tolist() == [[1, 2, 30]] * 2


@pytest.mark.parametrize(("mode", "expected"), [("one_per_group", [100, 201]), ("all_replicas", [100, 201, 102, 203])])
def test_nothing_keeps_a_group_equal(mode, expected):
    ir = popxl.Ir(4)
    with ir.main_graph:
        x = popxl.variable([100, 200], replica_grouping=ir.replica_grouping(2), retrieval_mode=mode)
        x += fed(np.arange(4))
    session = run_once(ir)
    assert (x.shape, x.shape_on_host, session.get_tensor_data(x).tolist()) == ((), (2,), expected)
    if mode == "all_replicas":
        with pytest.raises(NotImplementedError):
            session.write_variable_data(x, np.zeros(2, np.int32))


@given(LAYOUTS, st.integers(1, 7))
def test_a_sharded_variable_is_whole_on_the_host(layout, columns):
    ir = popxl.Ir(8)
    group = ir.replica_grouping(*layout)
    data = normal(group.num_groups, 3, columns)
    data, step = data if group.num_groups > 1 else data[0], normal(3, columns, seed=1)
    with ir.main_graph:
        handle, shard = popxl.replica_sharded_variable(data, replica_grouping=group)
        shard += collectives.replica_sharded_slice(popxl.constant(step), group)
    assert (shard.shape, shard.meta_shape) == ((-(-3 * columns // layout[1]),), (3, columns))
    np.testing.assert_array_equal(run_once(ir).get_tensor_data(handle), data + step)
    assert counters.variable_bytes_per_replica == 4 * shard.nelms


def test_shard_over_part_of_a_group():
    shards = evaluate(lambda: popxl.replica_sharded_variable([1, 2, 3, 4], shard_over=2)[1], replicas=4)
    assert shards.tolist() == [[1, 2], [3, 4], [1, 2], [3, 4]]


@pytest.mark.parametrize(("store", "expected"), [(True, [2, 3]), (False, [1, 2])])
def test_a_remote_variable_changes_only_when_stored(ir, store, expected):
    buffer = popxl.remote_buffer((2,), popxl.int32, 3)
    handle = popxl.remote_variable([1, 2], buffer, 2)
    with popxl.in_sequence():
        loaded = ops.init((2,), popxl.int32)
        ops.remote_load_(buffer, popxl.constant(1) + 1, loaded)
        loaded += 1
        if store:
            ops.remote_store(buffer, 2, loaded)
    assert run_once(ir).get_tensor_data(handle).tolist() == expected
    assert (counters.variable_bytes_per_replica, counters.remote_bytes_per_replica) == (0, 24)


def test_remote_memory_starts_as_garbage():
    assert np.isnan(evaluate(lambda: ops.remote_load(popxl.remote_buffer((), popxl.float32), 0)))


def shard_of(*shape):
    return popxl.replica_sharded_variable(normal(*shape))[1]


def buffer_of(*shape):
    return popxl.remote_buffer(shape, popxl.float32)


def test_shards_combine_with_scalars_and_uniform_tensors():
    def build():
        shard = shard_of(2, 2)
        positive = ops.relu(shard) * 2 + ops.init((2,), shard.dtype)
        return collectives.replicated_all_gather(positive)

    np.testing.assert_array_equal(evaluate(build, replicas=2)[0], 2 * np.maximum(normal(2, 2), 0))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda x: popxl.variable([1, 2, 3], replica_grouping=x.replica_grouping), PopartError, "one row per group"),
        (lambda x: collectives.replicated_all_gather(x, x.replica_grouping), ValueError, "is the axis"),
        (lambda x: collectives.replicated_all_reduce(x, "sum"), ValueError, "must be one of"),
        (
            lambda x: collectives.replicated_all_gather(shard_of(4), group=x.replica_grouping),
            PopartError,
            "not a shard",
        ),
        (lambda x: collectives.replicated_all_gather(shard_of(4).flatten()), PopartError, "compiler's order"),
        (lambda x: shard_of(4) + shard_of(2, 2), PopartError, "incompatible meta shapes"),
        (lambda x: ops.add_(shard_of(3), collectives.replicated_reduce_scatter(x)), PopartError, "incompatible"),
        (lambda x: shard_of(4)[:1], PopartError, "order of a shard"),
        (lambda x: ops.call(popxl.gir().create_graph(ops.exp, x), shard_of(6)), PopartError, "does not match"),
        (lambda x: popxl.replica_sharded_variable([1, 2], shard_over=3), ValueError, "must divide"),
        (lambda x: ops.remote_store(popxl.replica_sharded_buffer((6,), x.dtype), 0, x), PopartError, "holds shards"),
        (lambda x: ops.remote_store(buffer_of(1, 3), 0, x), ValueError, "does not match"),
        (lambda x: ops.remote_load(buffer_of(3), 1), PopartError, "outside"),
        (lambda x: popxl.RemoteBuffer((3,), x.dtype), TypeError, "entries"),
        (lambda x: popxl.remote_variable(ROWS[0], buffer_of(3)) + 1, PopartError, "host's handle"),
        (lambda x: popxl.remote_variable(ROWS, buffer_of(3)) and x, PopartError, "does not fit"),
        (lambda x: popxl.remote_replica_sharded_variable(ROWS[0], buffer_of(1)) and x, PopartError, "does not fit"),
    ],
)
def test_refused(build, error, message):
    with pytest.raises(error, match=message):
        evaluate(build, ROWS, replicas=2)


def test_sharding_needs_replicas(ir):
    with pytest.raises(ValueError, match="above 1"):
        shard_of(4)


def test_replicas_must_agree_on_a_branch_with_a_collective():
    def build(first, x):
        popxl.gir()._pb_ir.getSessionOptions().aliasZeroCopy = False
        graph = popxl.gir().create_graph(collectives.replicated_all_reduce, x)
        return ops.conditional(first, graph, popxl.gir().create_graph(ops.exp, x), [x], [x])

    with pytest.raises(PopartError, match="different branches"):
        evaluate(build, [True, False], ROWS, replicas=2)


@pytest.mark.parametrize(
    "use",
    [
        lambda shard: ops.where(popxl.constant(True), shard, shard),
        lambda shard: ops.maximum(shard, shard),
        lambda shard: ops.greater(shard, shard),
        ops.isfinite,
    ],
)
def test_ops_that_lose_the_order_of_a_shard_refuse_one(use):
    with popxl.Ir(2).main_graph:
        use(popxl.variable(ROWS))
        with pytest.raises(PopartError, match="does not carry replicated tensor sharding"):
            use(popxl.replica_sharded_variable(ROWS)[1])
