"""Each layer's output, gradients and buffers, against torch's layer holding the same weights."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mlrun import nn
from mlrun.autograd import Tensor

TOLERANCE = {"float32": 2e-5, "float64": 1e-11}


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def assert_close(ours, theirs):
    expected = theirs.detach().numpy()
    bound = TOLERANCE[expected.dtype.name]
    np.testing.assert_allclose(ours, expected, rtol=bound, atol=bound, strict=True)


def twins(name, *args, dtype="float64", **options):
    ours = getattr(nn, name)(*args, **options).to(dtype)
    theirs = getattr(torch.nn, name)(*args, **options).to(getattr(torch, dtype))
    rng = np.random.default_rng(1)
    for path, parameter in ours.named_parameters():
        parameter.data = rng.normal(size=parameter.shape).astype(dtype)
        theirs.get_parameter(path).data.copy_(torch.tensor(parameter.data))
    assert list(dict(ours.named_parameters())) == list(dict(theirs.named_parameters()))
    return ours, theirs


def assert_same_pass(ours, theirs, x):
    floats = x.dtype.kind == "f"
    mine, other = Tensor(x, requires_grad=floats), torch.tensor(x, requires_grad=floats)
    out, expected = ours(mine), theirs(other)
    assert_close(out.data, expected)
    grad = np.random.default_rng(2).normal(size=out.shape).astype(out.dtype)
    out.backward(grad)
    expected.backward(torch.tensor(grad))
    if floats:
        assert_close(mine.grad, other.grad)


def assert_same_layer(ours, theirs, x):
    assert_same_pass(ours, theirs, x)
    for path, parameter in ours.named_parameters():
        assert_close(parameter.grad, theirs.get_parameter(path).grad)
    for path, buffer in ours.named_buffers():
        assert_close(buffer.data, theirs.get_buffer(path))


KINKED = np.array([[-800, -3, -0.5, 0, 0.5, 3, 800]])
PLAIN = ("Identity", "ReLU", "LeakyReLU", "ELU", "GELU", "SiLU", "Sigmoid", "Tanh", "Softplus")
LAYERS = [
    *((name, (), {}, KINKED) for name in PLAIN),
    ("LeakyReLU", (0.3,), {}, KINKED),
    ("ELU", (0.3,), {}, KINKED),
    ("GELU", ("tanh",), {}, KINKED),
    ("Softmax", (1,), {}, normal(2, 3, 4)),
    ("LogSoftmax", (-1,), {}, KINKED),
    ("Flatten", (), {}, normal(2, 3, 4)),
    ("Linear", (4, 3), {}, normal(2, 5, 4)),
    ("Linear", (4, 3), {"bias": False}, normal(4)),
    ("Embedding", (5, 3), {}, np.int32([[0, 4, 4], [1, 0, 4]])),
    ("Conv2d", (2, 3, (3, 5)), {"padding": "same", "dilation": 2}, normal(2, 2, 5, 6)),
    ("MaxPool2d", (2,), {}, normal(2, 3, 5, 5)),
    ("AvgPool2d", (2,), {}, normal(2, 3, 5, 5)),
    ("BatchNorm1d", (3,), {"momentum": 0.3, "eps": 0.01}, normal(5, 3)),
    ("BatchNorm1d", (3,), {"affine": False}, normal(1, 3, 4)),
    ("BatchNorm2d", (3,), {}, normal(4, 3, 2, 5) + 2),
    ("LayerNorm", (4,), {}, normal(4)),
    ("LayerNorm", ((3, 4),), {"eps": 0.01}, normal(2, 3, 4)),
    ("LayerNorm", (4,), {"elementwise_affine": False}, normal(2, 3, 4)),
]


def test_every_layer_is_tested():
    classes = {name for name in nn.__all__ if name[0].isupper() and not name.endswith("Loss")}
    separately = {"Dropout", "MultiheadAttention", "Module", "ModuleList", "Parameter", "Sequential"}
    separately |= {"Conv1d", "ConvTranspose2d", "GRU", "GroupNorm", "LSTM", "RMSNorm"}  # in test_sequence_layers.py
    assert classes == {name for name, *_ in LAYERS} | separately


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize(("name", "args", "options", "x"), LAYERS, ids=[name for name, *_ in LAYERS])
def test_layers_in_training_and_evaluation(name, args, options, x, dtype):
    ours, theirs = twins(name, *args, dtype=dtype, **options)
    x = x.astype(dtype) if x.dtype.kind == "f" else x
    for training in (True, True, False):
        assert_same_layer(ours.train(training), theirs.train(training), x)
    assert_close(Tensor(ours(x)).data, theirs(torch.tensor(x)))  # a plain array as the input


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@settings(max_examples=150)
@given(pairs(1, 3), pairs(1, 3), pairs(0, 3), pairs(1, 2), st.integers(1, 3), pairs(1, 5), pairs(5, 7), st.booleans())
def test_any_convolution(kernel, stride, padding, dilation, groups, channels, image, bias):
    inputs, outputs = (each * groups for each in channels)
    layers = twins("Conv2d", inputs, outputs, kernel, stride, padding, dilation, groups, bias)
    assert_same_layer(*layers, normal(2, inputs, *image))


@pytest.mark.parametrize("name", ["MaxPool2d", "AvgPool2d"])
@given(pairs(1, 4), pairs(1, 3), pairs(0, 2), pairs(4, 7))
def test_any_pooling_with_ties(name, kernel, stride, padding, image):
    padding = tuple(min(margin, size // 2) for margin, size in zip(padding, kernel, strict=True))
    assert_same_layer(*twins(name, kernel, stride, padding), normal(2, 3, *image).round() - 5)


@pytest.mark.parametrize(("name", "args"), [("Conv2d", (8, 8, 3, 1, 1)), ("MaxPool2d", (3, 2))])
def test_batches_larger_than_one_cache_chunk(name, args):
    assert_same_layer(*twins(name, *args), normal(23, 8, 16, 16))


@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("causal", [False, True])
def test_attention(causal, dtype):
    ours = nn.MultiheadAttention(6, 2, causal=causal, init="torch", rng=np.random.default_rng(0)).to(dtype)
    theirs = torch.nn.MultiheadAttention(6, 2, batch_first=True, dtype=getattr(torch, dtype))

    def packed(field):
        def read(tensor):
            return np.zeros(6, dtype) if tensor is None else getattr(tensor, field)

        projections = (ours.query, ours.key, ours.value)
        return {
            "in_proj_weight": np.concatenate([read(each.weight) for each in projections]),
            "in_proj_bias": np.concatenate([read(each.bias) for each in projections]),
            "out_proj.weight": read(ours.out.weight),
            "out_proj.bias": read(ours.out.bias),
        }

    theirs.load_state_dict({name: torch.tensor(value) for name, value in packed("data").items()})
    mask = torch.ones(4, 4, dtype=torch.bool).triu(1) if causal else None
    assert_same_pass(ours, lambda x: theirs(x, x, x, attn_mask=mask)[0], normal(3, 4, 6).astype(dtype))
    for name, grad in packed("grad").items():
        assert_close(grad, theirs.get_parameter(name).grad)


@pytest.mark.parametrize("dtype", TOLERANCE)
def test_dropout_keeps_the_mean_and_is_off_in_evaluation(dtype):
    layer, x = nn.Dropout(0.75, rng=np.random.default_rng(0)), Tensor(np.ones(20_000, dtype), requires_grad=True)
    out = layer(x)
    out.sum().backward()
    assert set(out.tolist()) == {0, 4}
    assert out.data.mean() == pytest.approx(1, abs=0.05)  # four standard errors
    np.testing.assert_array_equal(x.grad, out.data, strict=True)
    assert layer(x).tolist() != out.tolist()
    assert layer.eval()(x).tolist() == x.tolist()


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: nn.Linear(0, 2), "whole numbers above 0"),
        (lambda: nn.Embedding(3, 0), "whole numbers above 0"),
        (lambda: nn.BatchNorm1d(2.5), "whole numbers above 0"),
        (lambda: nn.LayerNorm(()), "whole numbers above 0"),
        (lambda: nn.Conv2d("3", 3, 3), "whole numbers above 0"),
        (lambda: nn.Linear(2, 2, init="kaiming"), "init must be"),
        (lambda: nn.Linear(2, 2, rng=0), "rng must be a Generator"),
        (lambda: nn.Linear(2, 2)(normal(2, 3)), r"takes 2 features.*\(2, 3\)"),
        (lambda: nn.Embedding(3, 2)([3]), "do not fit an axis of 3"),
        (lambda: nn.Embedding(3, 2)([-1]), "do not fit an axis of 3"),
        (lambda: nn.Embedding(3, 2)([1.0]), "whole numbers"),
        (lambda: nn.Dropout(1), "below 1"),
        (lambda: nn.GELU("fast"), "approximate must be"),
        (lambda: nn.Conv2d(3, 4, 3, groups=2), "groups do not divide"),
        (lambda: nn.Conv2d(3, 4, (3, 3, 3)), "kernel_size must be"),
        (lambda: nn.Conv2d(3, 4, 3, stride=1.5), "stride must be"),
        (lambda: nn.Conv2d(3, 4, 2, padding="same"), "odd kernel"),
        (lambda: nn.Conv2d(3, 4, 3)(normal(1, 5, 5, 3)), r"takes \(batch, 3, height, width\)"),
        (lambda: nn.Conv2d(3, 4, 3)(normal(1, 3, 2, 5)), "3x3 window does not fit in a 2x5"),
        (lambda: nn.MaxPool2d(2, padding=2), "more than half"),
        (lambda: nn.AvgPool2d(2)(normal(4, 4)), "AvgPool2d takes"),
        (lambda: nn.BatchNorm1d(2, momentum=None), "momentum must be"),
        (lambda: nn.BatchNorm1d(2)(normal(1, 2)), "more than one row"),
        (lambda: nn.BatchNorm2d(2)(normal(3, 2)), "takes 4 axes"),
        (lambda: nn.LayerNorm(2, eps=-1), "eps must be"),
        (lambda: nn.LayerNorm(2)(normal(2, 3)), r"ends in \(2,\)"),
        (lambda: nn.MultiheadAttention(6, 4), "heads do not divide"),
        (lambda: nn.MultiheadAttention(6, 2)(normal(2, 6)), r"takes \(batch, length, features\)"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        misuse()
