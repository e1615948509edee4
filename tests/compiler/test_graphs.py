"""Compiled Graphs against the plain executor, whose arithmetic is NumPy's."""

import math
import platform

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mlrun import nn
from mlrun.autograd import Tensor, concat, maximum, where
from mlrun.autograd.context import FLOAT, setting
from mlrun.autograd.primitives import PRIMITIVES
from mlrun.autograd.tracing import trace
from mlrun.compiler import native
from mlrun.compiler.rules import RULES
from mlrun.data.keys import Key
from mlrun.data.source import Microbatch
from mlrun.engines.numpy.engine import NumpyEngine
from mlrun.graph import Program
from mlrun.optim.rules import SGD
from mlrun.training.settings import TrainerSettings
from mlrun.training.updating import plan_update, update_program
from mlrun.verify.builtin import check_builtin
from mlrun.verify.cases import PRIMITIVE_CASES


def executed(function, arrays, compile, threads=1):
    """What `function` returns for these arrays, and the gradient of its `objective` for the float ones."""
    weights = {f"model/{place}": array for place, array in enumerate(arrays)}
    trained = {name: array.dtype.kind == "f" for name, array in weights.items()}
    with setting(FLOAT, arrays[0].dtype):
        graph = trace(lambda t: function(*(t.declare(name, Tensor(weights[name], trained[name])) for name in weights)))
    base, state = update_program(
        plan_update(SGD(), TrainerSettings(), weights, trained, []), weights, arrays[0].dtype.name
    )
    differentiates = "objective" in dict(graph.outputs)
    program = Program(**vars(base), train={1: graph} if differentiates else {}, eval={1: graph})
    with NumpyEngine(compile=compile, threads=threads).open(program, state) as session:
        batch = Microbatch({"weight": np.ones(1)}, 1, Key(0, "train", 0, 0))
        if not differentiates:
            return session.forward(batch)
        outputs, grads = session.gradients(batch)
    return outputs | grads


def assert_alike(function, arrays, tolerance=1e-11):
    theirs, ours = (executed(function, arrays, compile) for compile in (False, True))
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        assert (ours[name].shape, ours[name].dtype) == (expected.shape, expected.dtype), name
        scale = np.abs(expected[np.isfinite(expected)].astype(float)).max(initial=1)
        np.testing.assert_allclose(ours[name], expected, rtol=0, atol=tolerance * scale, err_msg=name)


def weighted(out, *parameters):
    total = (out * np.random.default_rng(1).normal(size=out.shape)).sum()
    return {"objective": sum((each.sum() for each in parameters), total), "out": out}


def test_every_primitive_has_a_rule():
    assert RULES.keys() == PRIMITIVES.keys()


@pytest.mark.parametrize(
    "names", [["conv2d", "max_pool2d", "take", "gather", "max"], pytest.param(PRIMITIVE_CASES, marks=pytest.mark.long)]
)
def test_gradcheck_passes_on_compiled_code(names):
    report = check_builtin(NumpyEngine(compile=True), seed=0, names=names)
    assert report and all("from_numpy" in check.facts for check in report.checks)


def like(other, x):
    """The elements of `other`, repeated into the shape of x."""
    return other.reshape(-1)[np.arange(x.size) % other.size].reshape(x.shape)


def images(x):
    return x.reshape(1, x.shape[0], x.shape[1], -1)


# Each makes a Tensor of three axes from two, with a whole number `n` to choose by.
OPS = {
    "add": lambda x, y, n: x + like(y, x),
    "scale": lambda x, y, n: x * like(y, x.sum(n % 3, keepdims=True)),
    "square": lambda x, y, n: x * x - x / (x.abs() + 1),
    "function": lambda x, y, n: getattr(x, ("tanh", "sigmoid", "gelu", "relu", "softplus", "sin", "cos")[n % 7])(),
    "choose": lambda x, y, n: where(x > 0.1, maximum(x, y.mean()), -x),
    "permute": lambda x, y, n: x.permute(np.random.default_rng(n).permutation(3).tolist()),
    "reshape": lambda x, y, n: x.reshape(x.shape[n % 3], 1, -1) if n % 2 else x.reshape(x.shape[::-1]),
    "slice": lambda x, y, n: x[:, n % x.shape[1] :: 1 + n % 2, : 1 + n],
    "broadcast": lambda x, y, n: x[:1].broadcast_to(1 + n % 4, *x.shape[1:]),
    "concat": lambda x, y, n: concat([x, like(y, x), x], n % 3),
    "reduce": lambda x, y, n: getattr(x, ("sum", "max", "var", "mean")[n % 4])(sorted({n % 3, n % 5 % 3}), True),
    "softmax": lambda x, y, n: x.log_softmax(n % 3),
    "matmul": lambda x, y, n: x @ x.swapaxes(1, 2) / x.shape[2] if n % 2 else x.swapaxes(1, 2) @ like(y, x)[0] / 9,
    "linear": lambda x, y, n: x._op("linear", x[0].tanh(), like(y, x[0, :, 0])) / x.shape[2],
    "take": lambda x, y, n: x[:, np.random.default_rng(n).integers(x.shape[1], size=1 + n % 19)],
    "gather": lambda x, y, n: x.gather(n % 3, concat([x.argmax(n % 3).unsqueeze(n % 3)] * (1 + n % 2), n % 3)),
    "layer_norm": lambda x, y, n: x._op("layer_norm", like(y, x[0, 0]), x[0, 0], eps=0.1),
    "batch_norm": lambda x, y, n: x._op("batch_norm", like(y, x[0, :, 0]), x[0, :, 0], eps=0.1),
    "pool": lambda x, y, n: (nn.MaxPool2d, nn.AvgPool2d)[n % 2](2 + n % 3, 1 + n % 5 % 3, 1 + n % 3 // 2)(images(x))[0],
}  # fmt: skip
steps = st.tuples(st.sampled_from(sorted(OPS)), *[st.integers(0, 99)] * 3)
# On both sides of a vector's length.
shapes = st.tuples(*[st.sampled_from([1, 2, 3, 7, 8, 9, 17, 33])] * 3).filter(lambda shape: np.prod(shape) < 3000)


def check_random_graph(program, first, second):
    def function(*parameters):
        values = list(parameters)
        for op, x, y, n in program:
            out = OPS[op](values[-1 - x % 3 % len(values)], values[y % len(values)], n)
            values += [out] if out.size < 20_000 else []
        return weighted(values[-1], *parameters) | {"other": values[len(values) // 2]}

    rng = np.random.default_rng(0)
    assert_alike(function, [rng.normal(size=first), rng.normal(size=second)], 1e-9)


def random_graphs(examples):
    quiet = settings(max_examples=examples, suppress_health_check=[HealthCheck.function_scoped_fixture])
    return lambda test: quiet(given(st.lists(steps, min_size=2, max_size=7), shapes, shapes)(test))


@random_graphs(25)
def test_any_graph_gives_the_plain_values_and_gradients(program, first, second):
    check_random_graph(program, first, second)


@pytest.mark.long
@random_graphs(300)
def test_many_more_graphs(program, first, second):
    check_random_graph(program, first, second)


def convolved(options):
    return lambda x, weight, bias: weighted(x._op("conv2d", weight, bias, **options))


pairs = lambda low, high: st.tuples(*[st.integers(low, high)] * 2)  # noqa: E731


@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(pairs(1, 3), pairs(1, 3), pairs(0, 3), pairs(1, 2), st.integers(1, 3), pairs(1, 11), pairs(5, 9))
def test_any_convolution(kernel, stride, padding, dilation, groups, channels, image):
    rng, (inputs, outputs) = np.random.default_rng(0), channels
    sizes = (2, groups * inputs, *image), (groups * outputs, inputs, *kernel), (groups * outputs,)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    assert_alike(convolved(options), [rng.normal(size=size) for size in sizes])


@pytest.mark.parametrize(("rows", "depth", "columns"), [(67, 530, 270), (2310, 19, 5), (17, 300, 470), (5, 1031, 1)])
def test_long_and_wide_products_are_right_and_the_same_on_any_number_of_threads(rows, depth, columns):
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=size).astype("float32") for size in ((rows, depth), (columns, depth), (columns,))]

    def function(x, weight, bias):
        return weighted(x._op("linear", weight, bias).tanh())

    assert_alike(function, arrays, 1e-4)
    one, three = (executed(function, arrays, True, threads) for threads in (1, 3))
    assert all(one[name].tobytes() == three[name].tobytes() for name in one)


@pytest.mark.parametrize("shape", [(200_003, 1, 17), (2, 100_003, 17), (1_000_003, 1, 1)])
def test_a_long_sum_of_any_length_keeps_its_precision(shape):
    x = np.random.default_rng(0).choice(np.array([0.1, 0.7], "float32"), shape)
    found = executed(lambda x: {"sum": x.sum((0, 1)), "product": x[:, 0].T @ x[:, 0]}, [x], True)
    wide = x.astype(float)
    np.testing.assert_allclose(found["sum"], wide.sum((0, 1)), rtol=3e-6)
    np.testing.assert_allclose(found["product"], wide[:, 0].T @ wide[:, 0], rtol=3e-6)


def test_a_rule_that_would_read_past_its_array_is_refused(monkeypatch):
    monkeypatch.setitem(RULES, "neg", RULES["neg"]._replace(forward=lambda x: x.at({"i": 5}, {"": 1, "i": 1})))
    with pytest.raises(ValueError, match="would reach elements 1 to 5"):
        executed(lambda x: {"out": -x}, [np.ones(5)], True)


def test_whole_numbers_and_booleans():
    def function(x, small, large):
        flags = (small > 3) | (large < 0) & ~(x < 0)
        results = [
            small + small,
            small * small,
            -large,
            large.abs(),
            maximum(large, 2),
            flags,
            flags.max(0),
            flags.sum(),
        ]
        results += [small.max(1), large.argmax(1), large @ large.T, (x * 9).to("int32"), small.to("int8"), x.to(bool)]
        return {str(place): each for place, each in enumerate([*results, large.to(x.dtype), small.to("float32")])}

    rng, shape = np.random.default_rng(0), (5, 19)
    assert_alike(
        function, [rng.normal(size=shape), rng.integers(256, size=shape, dtype="uint8"), rng.integers(-9, 9, shape)]
    )


def test_nan_and_infinity_spread_as_in_numpy():
    def function(x):
        results = [x.max(1), x.max(0), x.argmax(1), x.relu(), maximum(x, x[::-1]), x.isfinite(), x.sum(1), x.abs()]
        return {
            str(place): each for place, each in enumerate([*results, x.log_softmax(), nn.MaxPool2d(2)(x[None, None])])
        }

    x = np.random.default_rng(0).normal(size=(6, 21))
    x[0, 3] = x[1, 20] = x[1, 7] = np.nan
    x[2, 0], x[3, 5], x[4] = np.inf, -np.inf, -np.inf
    assert_alike(function, [x])


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="it runs the code of older x86 processors")
@pytest.mark.parametrize("features", ["", "+avx,+avx2,+fma"])
def test_processors_with_shorter_vectors_get_the_same_results(features, monkeypatch):
    host = native.this_processor()
    older = ",".join(each for each in features.split(",") if each in host.features.split(","))
    monkeypatch.setattr(native, "this_processor", lambda: host._replace(name="x86-64", features=older))
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=size).astype("float32") for size in ((13, 21), (11, 21))]
    assert_alike(lambda x, w: weighted((x @ w.T).gelu().log_softmax()[:, ::2].cos()), arrays, 1e-5)


@pytest.mark.parametrize("index", [-1, 4, 2**40])
def test_an_index_out_of_range_is_an_error_and_reads_no_other_memory(index):
    table, good = np.ones((4, 3)), np.array([0, 3])
    graph = trace(
        lambda t: {"out": t.declare("table", Tensor(table))._op("take", t.declare("x", Tensor(good)), axis=0)}
    )
    program = Program("float64", (), graph, train={2: graph}, eval={2: graph})
    batch = Microbatch({"table": table, "x": np.array([0, index]), "weight": np.ones(2)}, 2, Key(0, "val", 0, 0))
    with NumpyEngine(compile=True).open(program, {}) as session, pytest.raises(IndexError, match=f"{index} is"):
        session.forward(batch)


def exact(name, x):
    """From the C library, in double precision."""
    functions = {
        "sigmoid": lambda v: 1 / (1 + math.exp(-v)) if v > -700 else 0.0,
        "softplus": lambda v: max(v, 0) + math.log1p(math.exp(-abs(v))),
        "gelu": lambda v: v * math.erfc(-v / math.sqrt(2)) / 2,
    }
    return np.array([functions.get(name, getattr(math, name, None))(float(each)) for each in x])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_elementary_functions_are_within_a_few_roundings(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)

    def signed(most):
        return rng.choice([-1, 1], 3000) * np.append(rng.uniform(0, most, 2000), 10 ** rng.uniform(-9, 0, 1000))

    samples = {name: signed(most) for name, most in {"exp": 85, "tanh": 12, "sigmoid": 60, "softplus": 60}.items()}
    samples |= {"sin": signed(1e4), "cos": signed(1e4), "gelu": signed(3)}
    samples["log"] = np.append(
        np.geomspace(float(info.smallest_subnormal), float(info.max) / 2, 2000), rng.uniform(0.5, 2, 1000)
    )
    arrays = [x.astype(dtype) for x in samples.values()]
    found = executed(lambda *xs: {name: getattr(x, name)() for name, x in zip(samples, xs, strict=True)}, arrays, True)
    for name, x in zip(samples, arrays, strict=True):
        # The tail of gelu is exp(-x^2 / 2), which magnifies the rounding of x^2.
        np.testing.assert_allclose(
            found[name], exact(name, x), rtol=(20 if name == "gelu" else 4) * info.eps, err_msg=name
        )
    special = np.array([0, -0.0, -1, np.inf, -np.inf, np.nan, 1e30, -1e30, 800, -800], dtype)
    names = ("exp", "log", "tanh", "sigmoid", "softplus", "gelu")
    assert_alike(
        lambda x: {name: getattr(x.clip(-1e3, 1e3) if name == "gelu" else x, name)() for name in names}, [special], 1e-6
    )


def test_numpy_keeps_its_subnormal_numbers_after_compiled_code_has_run():
    tiny = np.full(3, 1e-20, "float32")
    found = executed(lambda x: {"square": x * x}, [tiny], True)["square"]
    assert (tiny * tiny > 0).all() and (found <= tiny * tiny).all()
