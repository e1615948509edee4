"""Recurrent layers, masked attention, and the convolutions and norms that are composed of other primitives."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from mlrun import nn
from mlrun.autograd import Tensor
from mlrun.data.dataset import flatten
from nn.test_layers import assert_close, assert_same_layer, normal, twins

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'", "ignore:LSTM with projections")


def pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


def assert_same_calls(ours, theirs, *inputs):
    """Each output, and each input's gradient."""
    mine, other = [Tensor(x, requires_grad=True) for x in inputs], [torch.tensor(x, requires_grad=True) for x in inputs]
    outputs = zip(flatten("", ours(*mine)).values(), flatten("", theirs(*other)).values(), strict=True)
    total = expected_total = 0
    for out, expected in outputs:
        assert_close(out.data, expected)
        weights = np.random.default_rng(2).normal(size=out.shape).astype(out.dtype)
        total, expected_total = total + (out * weights).sum(), expected_total + (expected * torch.tensor(weights)).sum()
    total.backward()
    expected_total.backward()
    for x, twin in zip(mine, other, strict=True):
        assert_close(x.grad, twin.grad)


def assert_same_gradients(ours, theirs):
    for path, parameter in ours.named_parameters():
        assert_close(parameter.grad, theirs.get_parameter(path).grad)


@given(
    st.integers(1, 4),
    st.integers(1, 3),
    st.sampled_from([0, 1, 3, "same", "valid"]),
    st.integers(1, 2),
    st.integers(1, 2),
    st.booleans(),
    st.sampled_from(["zeros", "reflect", "replicate", "circular"]),
)
def test_conv1d(kernel, stride, padding, dilation, groups, bias, mode):
    layers = twins("Conv1d", 4, 6, kernel, 1 if padding == "same" else stride, padding, dilation, groups, bias, mode)
    assert_same_layer(*layers, normal(2, 4, 9))


@given(pairs(1, 4), pairs(1, 3), pairs(0, 2), pairs(0, 2), st.integers(1, 2), st.booleans(), pairs(1, 3))
def test_conv_transpose2d(kernel, stride, padding, extra, groups, bias, dilation):
    assume(all(each < max(steps) for each, *steps in zip(extra, stride, dilation, strict=True)))
    layers = twins("ConvTranspose2d", 4, 6, kernel, stride, padding, extra, groups, bias, dilation)
    assert_same_layer(*layers, normal(2, 4, 5, 6))


def test_conv_transpose2d_starts_at_the_scale_of_hes_conv2d():
    layer = nn.ConvTranspose2d(32, 8, 4, 2, 1, rng=np.random.default_rng(0))
    assert layer(normal(4, 32, 16, 16)).data[..., 1:-1, 1:-1].var() == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("name", "arguments", "shape"),
    [
        ("RMSNorm", (5,), (2, 3, 5)),
        ("RMSNorm", ((3, 5), 0.1, False), (2, 3, 5)),
        ("GroupNorm", (2, 6), (3, 6, 2, 4)),
        ("GroupNorm", (1, 6, 0.1, False), (3, 6)),
        ("Conv1d", (2, 3, 3), (2, 2, 6)),
        ("ConvTranspose2d", (2, 3, 3, 2), (2, 2, 3, 3)),
    ],
)
def test_layers_in_both_dtypes(name, arguments, shape, dtype):
    assert_same_layer(*twins(name, *arguments, dtype=dtype), normal(*shape).astype(dtype))


@given(st.sampled_from(["LSTM", "GRU"]), st.integers(1, 2), *[st.booleans()] * 6)
def test_recurrent_layers(name, depth, bias, batch_first, both_ways, projects, starts, padded):
    more = {"proj_size": 2} if projects and name == "LSTM" else {}
    ours, theirs = twins(name, 3, 4, depth, bias, batch_first, 0.0, both_ways, **more)
    widths = [more.get("proj_size", 4), 4][: 2 if name == "LSTM" else 1] if starts else []
    lengths = [5, 1, 3] if padded else None

    def hx(states):
        return (states if name == "LSTM" else states[0]) if states else None

    def packing(x, *states):
        if not padded:
            return theirs(x, hx(states))
        output, last = theirs(pack_padded_sequence(x, lengths, batch_first, enforce_sorted=False), hx(states))
        return pad_packed_sequence(output, batch_first)[0], last

    inputs = [normal(3, 5, 3) if batch_first else normal(5, 3, 3)]
    inputs += [normal(depth * (1 + both_ways), 3, width) + index for index, width in enumerate(widths)]
    assert_same_calls(lambda x, *states: ours(x, hx(states), lengths=lengths), packing, *inputs)
    assert_same_gradients(ours, theirs)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_padding_on_either_side_changes_no_number_even_if_it_is_nan(kind):
    layer, x = kind(3, 4, 2, batch_first=True, bidirectional=True).to("float64"), normal(1, 4, 3)
    padded, mask = np.pad(x, [(0, 0), (2, 3), (0, 0)], constant_values=np.nan), np.pad([[1] * 4], [(0, 0), (2, 3)])
    found = []
    for output in (layer(x)[0], layer(padded, mask=mask)[0][:, 2:6]):
        layer.zero_grad()
        output.square().sum().backward()
        found.append(np.concatenate([output.data.ravel(), *(each.grad.ravel() for each in layer.parameters())]))
    np.testing.assert_allclose(*found, rtol=0, atol=1e-14, equal_nan=False)


def attention_twins(**options):
    ours = nn.MultiheadAttention(8, 2, kdim=5, vdim=3, init="torch", rng=np.random.default_rng(0), **options)
    theirs = torch.nn.MultiheadAttention(8, 2, kdim=5, vdim=3, batch_first=True).double()
    weights = ours.to("float64").state_dict()
    state = {f"{name[0]}_proj_weight": weights[f"{name}.weight"] for name in ("query", "key", "value")}
    state["in_proj_bias"] = np.concatenate([weights["query.bias"], np.zeros(8), weights["value.bias"]])
    state |= {f"out_proj.{name}": weights[f"out.{name}"] for name in ("weight", "bias")}
    theirs.load_state_dict({name: torch.tensor(array) for name, array in state.items()})
    return ours, theirs


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("shape", [(3, 6), (3, 4, 6), (3, 2, 4, 6)])
def test_masked_cross_attention(shape, causal):
    (ours, theirs), mask = attention_twins(causal=causal), normal(*shape) > 0
    mask[..., 0] = True
    seen = np.broadcast_to(mask.reshape(3, *[1] * (4 - mask.ndim), *shape[1:]), (3, 2, 4, 6))
    hidden = torch.tensor(~(seen & np.tri(4, 6, 0 if causal else 6, bool))).flatten(0, 1)
    inputs = normal(3, 4, 8), normal(3, 6, 5), normal(3, 6, 3)
    assert_same_calls(lambda *x: ours(*x, mask=mask), lambda *x: theirs(*x, attn_mask=hidden)[0], *inputs)
    for name in ("query", "key", "value"):
        assert_close(getattr(ours, name).weight.grad, getattr(theirs, f"{name[0]}_proj_weight").grad)


def test_a_query_that_sees_no_key_takes_nothing():
    layer, x = nn.MultiheadAttention(4, 2, causal=True, init="torch"), Tensor(normal(1, 3, 4), requires_grad=True)
    output = layer(x, mask=[[0, 1, 1]])
    output.sum().backward()
    np.testing.assert_array_equal(output.data[0, 0], layer.out.bias.data)
    assert np.isfinite(x.grad).all() and not x.grad[0, 0].any()


def test_rotary_positions_are_products_with_complex_phases():
    layer = nn.MultiheadAttention(8, 2, bias=False, rotary=True, rotary_base=50).to("float64")
    weights = {name: torch.tensor(array) for name, array in layer.state_dict().items()}
    phases = torch.exp(1j * torch.arange(5.0).double()[:, None] * 50 ** -torch.tensor([0, 0.5]).double())

    def reference(x):
        query, key, value = (
            (x @ weights[f"{name}.weight"].T).unflatten(2, (2, 4)).transpose(1, 2) for name in ("query", "key", "value")
        )
        query, key = (torch.view_as_real(torch.complex(*z.chunk(2, -1)) * phases).flatten(3) for z in (query, key))
        mixed = torch.nn.functional.scaled_dot_product_attention(query, key, value)
        return mixed.transpose(1, 2).flatten(2) @ weights["out.weight"].T

    assert_same_calls(layer, reference, normal(2, 5, 8))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.MultiheadAttention(4, 2)(normal(2, 3, 4), mask=np.ones((2, 3))), "Use mask > 0"),
        (lambda: nn.MultiheadAttention(4, 2)(normal(2, 3, 4), mask=np.ones((3, 3), bool)), r"shape \(2, 3\)"),
        (lambda: nn.MultiheadAttention(4, 2)(normal(2, 3, 4), normal(2, 5, 4), normal(2, 4, 4)), "value for each key"),
        (lambda: nn.MultiheadAttention(6, 2, rotary=True), "even number"),
        (lambda: nn.LSTM(3, 4)(normal(5, 2, 3), np.array([5, 2])), "as lengths="),
        (lambda: nn.LSTM(3, 4)(normal(5, 2, 3), lengths=[5, 2, 1, 1, 1]), r"lengths of shape \(2,\)"),
        (lambda: nn.GRU(3, 4)(normal(5, 2, 3), normal(2, 4)), r"shape \(1, 2, 4\)"),
        (lambda: nn.GRU(3, 4, dropout=0.5), "between layers"),
        (lambda: nn.Conv1d(2, 2, 3)(normal(2, 5, 2)), r"\(batch, 2, length\)"),
        (lambda: nn.ConvTranspose2d(2, 2, 3, 2, output_padding=2), "less than the stride"),
        (lambda: nn.GroupNorm(4, 6), "do not divide"),
    ],
)
def test_misuse_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
