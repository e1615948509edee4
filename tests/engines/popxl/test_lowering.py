"""Every primitive's value and gradient on popxl, against the NumPy engine."""

import numpy as np
import pytest

from autograd.test_primitives import CASES as PRIMITIVE_CASES
from engines.popxl.target import NUMPY, engine
from mlrun.autograd import Tensor
from mlrun.autograd.primitives import PRIMITIVES
from mlrun.autograd.tracing import trace
from mlrun.data.source import Microbatch
from mlrun.engines.popxl import sim
from mlrun.graph import Graph, Program

RNG = np.random.default_rng(0)
TIED, IMAGES = RNG.integers(-1, 2, (3, 4)).astype(float), RNG.integers(0, 2, (2, 3, 7, 6)).astype(float)
WHOLE, FLAGS = RNG.integers(-5, 5, (3, 3)), RNG.random((3, 3)) > 0.5
GAPS = np.array([[1, np.nan, 2], [-np.inf, -np.inf, -np.inf], [np.inf, -np.inf, 0]])
WIDE = np.concatenate([np.linspace(-30, 30, 61), [-1e4, 1e4]])


def primitive(name, attrs):
    return lambda first, *rest: first._op(name, *rest, **attrs)


def pool(kernel, stride, padding):
    return primitive("max_pool2d", {"kernel": kernel, "stride": stride, "padding": padding})


CASES = {
    f"{name}-{number}": (primitive(name, attrs), *inputs)
    for number, (name, _, inputs, attrs) in enumerate(case.values for case in PRIMITIVE_CASES)
    if attrs.get("dtype") != "float64"
} | {
    "maximum-ties": (primitive("maximum", {}), TIED, TIED[0]),
    "max-ties": (lambda x: x.max(1), TIED),
    "max-infinite": (lambda x: x.max(1).exp(), np.array([[-np.inf, -np.inf], [-np.inf, 1]])),
    "min-ties": (lambda x: x.min(), TIED),
    "argmax-ties": (lambda x: x.argmax(0), TIED),
    "pool-ties": (pool((2, 2), (2, 2), (0, 0)), IMAGES),
    "pool-ties-overlapping": (pool((3, 3), (2, 1), (1, 1)), IMAGES),
    "pool-blank": (pool((2, 3), (1, 2), (1, 0)), IMAGES * 0),
    "pool-detached": (lambda x: pool((3, 2), (2, 1), (1, 0))(x.detach()), IMAGES - 2),
    "clip-on-bounds": (lambda x: x.clip(-1, 0), TIED),
    "root-of-clipped": (lambda x: x.clip(min=0).sqrt(), np.array([-1.0, 4.0])),
    "root-of-relu": (lambda x: x.relu().sqrt(), np.array([-1.0, 4.0])),
    "root-of-maximum": (lambda x: np.maximum(x, 0).sqrt(), np.array([-1.0, 4.0])),
    "root-of-pooled": (lambda x: pool((1, 2), (1, 2), (0, 0))(x).sqrt(), np.array([[[[-1.0, 0.0, 1.0, 4.0]]]])),
    "nan-in-relu": (lambda x: x.detach().relu(), GAPS),
    "nan-in-maximum": (lambda x: np.maximum(x.detach(), x.detach().T), GAPS),
    "nan-in-max": (lambda x: x.detach().max(1), GAPS),
    "nan-in-argmax": (lambda x: x.argmax(1), GAPS),
    "nan-in-pool": (lambda x: pool((1, 2), (1, 1), (0, 0))(x.detach()), GAPS[None, None]),
    "detour": (lambda x: (x.exp() * 2).detach().sin() * x.exp() + (x.exp() > 1) * x, TIED),
    "used-and-given-out": (lambda x: (y := x * 2).relu() + y * y, TIED),
    "kinks-at-zero": (lambda x: x.abs() + x.relu() * 2 + x.sigmoid() * 4 + x.softplus() * 8 + x**0 + x**2, TIED),
    "sigmoid-tails": (lambda x: x.sigmoid().log(), WIDE[:-2]),
    "softplus-tails": (lambda x: x.softplus().log(), WIDE[:-2]),
    "far-out": (lambda x: x.sigmoid() + x.softplus() + x.gelu() + x.tanh(), WIDE),
    "masked-softmax": (lambda x: (x + np.triu(np.full((3, 4), -np.inf), 1)).softmax(), TIED),
    "comparison-multiplied": (lambda x: (x > 0).to(x.dtype) * x, TIED),
    "through-whole-numbers": (lambda x: (x * 2).to(np.int64).to(x.dtype) * x, TIED),
    "own-argmax": (lambda x: x.gather(1, x.argmax(1).unsqueeze(1)), TIED),
    "fancy-indexing": (lambda x, index: x[::-1, index][..., 1::2, -1], IMAGES, np.array([-1, 0, 0])),
    "scalars": (lambda x, y: x * y + x.var(), np.array(2.0), np.array(-3.0)),
    "whole-arithmetic": (lambda a: (a @ a - a).abs().max(0) + (-a).sum(1) * a.argmax(1) + a.isfinite(), WHOLE),
    "bytes": (lambda a, x: a.to(x.dtype) * x, np.array([0, 200, 255, 7], np.uint8), TIED),
    "booleans": (lambda a: ((a * a.T) == a[::-1]).max(0).broadcast_to(2, 3), FLAGS),
    "input-as-output": (lambda x: x, TIED),
}


def build_program():
    """All the cases in one Graph, since a compilation on an SDK is slow."""
    state, arrays = {}, {"weight": np.ones(1, np.float32)}

    def record(tracer):
        outputs, objective = {}, 0
        for case, (function, *values) in CASES.items():
            inputs = []
            for place, value in enumerate(values):
                trained = value.dtype.kind == "f"
                name, value = (f"model/{case}/{place}", value.astype("f")) if trained else (f"x/{case}/{place}", value)
                (state if trained else arrays)[name] = value
                inputs.append(tracer.declare(name, Tensor(value, requires_grad=trained)))
            out = outputs[f"prediction/{case}"] = function(*inputs)
            if out.dtype.kind == "f":
                objective += (out * np.array(RNG.normal(size=out.shape), "f")).sum()
        return {**outputs, "objective": objective}

    graph = trace(record)
    path = graph.gradient_path("objective", state)
    trainable = tuple(name for name in state if graph.inputs.get(name) in path)
    program = Program("float32", trainable, Graph((), ()), train={1: graph}, eval={1: graph})
    return program, state, Microbatch(arrays, 1, None)


@pytest.fixture(scope="module")
def results():
    program, state, batch = build_program()
    found = []
    for each in (engine(steps_per_call=1), NUMPY):
        each.check(program)
        with each.open(program, state) as session:
            outputs, gradients = session.gradients(batch)
            found.append({**outputs, **gradients, **{f"eval/{k}": v for k, v in session.forward(batch).items()}})
    return found


@pytest.mark.parametrize("case", CASES)
def test_value_and_gradient_equal_numpy(results, case):
    ours, expected = results
    names = [name for name in expected if case in name.split("/")]
    assert len(names) >= 2
    for name in names:
        np.testing.assert_allclose(ours[name], expected[name], rtol=1e-5, atol=1e-5, strict=True, err_msg=name)


def test_an_infinite_gradient_stops_where_a_value_was_not_chosen():
    def record(tracer):
        return {"objective": tracer.declare("model/x", Tensor(x, requires_grad=True)).clip(min=0).sqrt().sum()}

    x = np.array([-1, 4], "f")
    program = Program("float32", ("model/x",), Graph((), ()), train={1: trace(record)})
    with engine().open(program, {"model/x": x}) as session:
        assert session.gradients(Microbatch({"weight": np.ones(1, "f")}, 1, None))[1]["model/x"].tolist() == [0, 0.25]


def test_every_primitive_is_lowered():
    sim.install()
    from mlrun.engines.popxl.worker.primitives import RULES

    assert set(RULES) == set(PRIMITIVES)
    assert {node.op for node in build_program()[0].train[1].nodes} >= set(PRIMITIVES)
