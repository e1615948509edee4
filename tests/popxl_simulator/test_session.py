import dataclasses

import numpy as np
import pytest

from popxl_simulator.harness import PopartError, counters, normal, ops, popxl, stored


def echo(shape=(3,), dtype=popxl.float32, transfers=1, replicas=1, loops=None):
    ir = popxl.Ir(replicas)
    ir.num_host_transfers = transfers
    with ir.main_graph:
        source, sink = popxl.h2d_stream(shape, dtype), popxl.d2h_stream(shape, dtype)
        ops.repeat(ir.create_graph(lambda: ops.host_store(sink, ops.host_load(source))), loops or transfers)
    return popxl.Session(ir, "ipu_model"), source, sink


def two_counters(**options):
    ir = popxl.Ir()
    with ir.main_graph:
        a, b = popxl.variable(0), popxl.variable(0)
        a += 1
        b += 1
    return popxl.Session(ir, **options), a, b


@pytest.mark.parametrize(("transfers", "replicas", "leading"), [(1, 1, ()), (4, 1, (4,)), (1, 2, (2,)), (4, 2, (4, 2))])
def test_leading_axes_are_transfers_then_replicas(transfers, replicas, leading):
    session, source, sink = echo(transfers=transfers, replicas=replicas)
    data = np.arange(transfers * replicas * 3.0).reshape(*leading, 3)
    with session:
        np.testing.assert_array_equal(session.run({source: data})[sink], data.astype(np.float32), strict=True)


def test_num_host_transfers_makes_no_loop():
    session, source, sink = echo(shape=(), transfers=3, loops=1)
    with session:
        np.testing.assert_equal(session.run({source: [1.0, 2.0, 3.0]})[sink], [1, np.nan, np.nan])


def test_loads_wrap_and_restart_with_each_run(ir):
    ir.num_host_transfers = 2
    source, digits = popxl.h2d_stream((), popxl.int32), popxl.variable(0)
    with popxl.in_sequence():
        for _ in range(3):
            ops.var_updates.copy_var_update_(digits, digits * 10 + ops.host_load(source))
    with popxl.Session(ir) as session:
        session.run({source: [1, 2]})
        session.run({source: [3, 4]})
    assert session.get_tensor_data(digits) == 121343


def test_the_shape_check_is_loose():
    session, source, sink = echo(shape=(), transfers=2)
    with session:
        assert session.run({source: np.arange(5.0).reshape(5, 1, 1)})[sink].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (np.ones((2, 4, 3), np.int32), PopartError),
        (np.ones((2, 4, 3), np.int64), PopartError),
        (np.ones((2, 4), np.uint32), PopartError),
        (np.ones((1, 4, 3), np.uint32), ValueError),
        (np.ones((2, 2, 3), np.uint32), ValueError),
        (np.ones((2, 4, 5), np.uint32), ValueError),
    ],
)
def test_inputs_are_not_cast_or_reshaped(data, error):
    session, source, _ = echo(dtype=popxl.uint32, transfers=2, replicas=4)
    with session, pytest.raises(error):
        session.run({source: data})


def test_inputs_must_be_exactly_the_loaded_streams(ir):
    loaded, unused = popxl.h2d_stream((), popxl.int32), popxl.h2d_stream((), popxl.int32)
    stored(ops.host_load(loaded))
    with popxl.Session(ir) as session:
        for inputs in ({}, {loaded: 1, unused: 1}):
            with pytest.raises(ValueError, match="Missing inputs"):
                session.run(inputs)


@pytest.mark.parametrize("spec", [((1,), popxl.float32), ((), popxl.float16)])
def test_host_store_needs_the_streams_shape_and_type(ir, spec):
    with pytest.raises(ValueError, match="does not match"):
        ops.host_store(popxl.d2h_stream(*spec), popxl.constant(1.0))


def test_the_device_does_not_share_memory_with_the_hosts_inputs(ir):
    source, kept = popxl.h2d_stream((1,), popxl.float32), popxl.variable([0.0])
    ops.var_updates.copy_var_update_(kept, ops.host_load(source))
    data = np.ones(1, np.float32)
    with popxl.Session(ir) as session:
        session.run({source: data})
        data[0] = 7
    assert session.get_tensor_data(kept) == 1


def test_a_session_freezes_its_ir_and_runs_only_when_entered():
    session, a, _ = two_counters()
    with pytest.raises(ValueError, match="not attached"):
        session.run()
    with pytest.raises(RuntimeError, match="cannot change"):
        session.ir.replication_factor = 2
    with session.ir.main_graph, pytest.raises(PopartError, match="frozen"):
        ops.negate(a)


def test_devices(ir):
    with pytest.raises(RuntimeError, match="no ops"):
        popxl.Session(ir)
    ops.remote_load(popxl.remote_buffer((), popxl.int32), 0)
    with pytest.raises(PopartError, match="no remote buffers"):
        popxl.Session(ir)
    with pytest.raises(ValueError, match="must be 'ipu_hw'"):
        popxl.Session(ir, "sim")
    ir.replication_factor = 2
    with pytest.raises(ValueError, match="one IPU"):
        popxl.Session(ir)


def test_leaving_downloads_unless_told_not_to_or_failing():
    for download in (True, False):
        session, a, _ = two_counters(weights_to_host_on_exit=download)
        with session:
            session.run()
        assert session.get_tensor_data(a) == int(download)
    session, a, _ = two_counters()
    with pytest.raises(KeyError), session:
        session.run()
        raise KeyError
    assert session.get_tensor_data(a) == 0


def test_get_tensor_data_gives_a_view_and_walks_its_argument_twice():
    session, a, b = two_counters()
    with session:
        first = session.get_tensor_data(a)
        session.run()
        assert session.get_tensor_data(a) == first == 1
        assert session.get_tensors_data(iter([a, b])) == {}


def test_only_compiled_variables_and_constants_can_be_read(ir):
    unused, constant = popxl.variable(1), popxl.constant(2)
    result = -constant
    session = popxl.Session(ir)
    assert session.get_tensor_data(constant) == 2
    with pytest.raises(TypeError):
        session.get_tensor_data(result)
    with pytest.raises(PopartError, match="no op uses"):
        session.get_tensor_data(unused)


@pytest.mark.parametrize(("download_first", "other"), [(False, 0), (True, 1)])
def test_writing_one_variable_rolls_the_others_back(download_first, other):
    session, a, b = two_counters()
    with session:
        session.run()
        if download_first:
            session.weights_to_host()
        session.write_variable_data(a, 50)
    assert session.get_tensors_data([a, b]) == {a: 50, b: other}


@pytest.mark.parametrize(("data", "error"), [(np.array(1), TypeError), (np.ones(1, np.int32), ValueError)])
def test_writes_need_the_exact_type_and_shape(data, error):
    session, a, _ = two_counters()
    with pytest.raises(error):
        session.write_variable_data(a, data)


def test_a_trip_to_the_host_changes_no_bits():
    def sums(detach_between_runs):
        with popxl.Ir().main_graph as graph, popxl.in_sequence():
            w = popxl.variable(normal(200, 200))
            total = stored(ops.sum(w, 0))
            ops.var_updates.copy_var_update_(w, w.T)
        with popxl.Session(graph.ir) as session:
            session.run()
            if not detach_between_runs:
                return session.run()[total]
        with session:
            return session.run()[total]

    assert sums(True).tobytes() == sums(False).tobytes()


def test_counters():
    before = dataclasses.replace(counters)
    session, a, _ = two_counters()
    with session, session:
        for _ in range(3):
            session.run()
        session.get_tensor_data(a)
        session.get_tensor_data(a)
    gains = np.subtract(dataclasses.astuple(counters), dataclasses.astuple(before))
    assert gains[:6].tolist() == [1, 1, 3, 0, 1, 2]
    assert (counters.variable_bytes_per_replica, counters.remote_bytes_per_replica) == (8, 0)
