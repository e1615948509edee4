"""Initial weights and noise have the stated distributions, and follow from a seed."""

import contextvars
import math

import numpy as np
import pytest
import torch

from mlrun import nn

SHAPE = (60, 40, 3, 3)


def assert_same_distribution(ours, theirs):
    """A two-sample Kolmogorov-Smirnov test at a level of 1e-4."""
    ours, theirs = np.sort(ours, None), np.sort(theirs.detach().numpy(), None)
    gap = np.abs(np.arange(ours.size) - np.searchsorted(theirs, ours)).max() / ours.size
    assert gap < math.sqrt(math.log(2 / 1e-4) / ours.size)
    assert ours.std() == pytest.approx(theirs.std(), rel=0.03)
    assert ours.dtype == np.float32


@pytest.mark.parametrize("name", nn.init.__all__)
def test_initialisers(name):
    torch.manual_seed(0)
    oracle = getattr(torch.nn.init, name.replace("he_", "kaiming_") + "_")
    expected = oracle(torch.empty(SHAPE), *[-1] * (name == "uniform"))
    assert_same_distribution(getattr(nn.init, name)(SHAPE, rng=np.random.default_rng(0)), expected)


@pytest.mark.parametrize(
    ("init", "oracle"),
    [("he", torch.nn.init.kaiming_normal_), ("xavier", torch.nn.init.xavier_uniform_), ("torch", lambda same: same)],
)
def test_a_layers_choice_of_initialiser(init, oracle):
    torch.manual_seed(0)
    layer = nn.Conv2d(40, 60, 3, init=init, rng=np.random.default_rng(0))
    assert_same_distribution(layer.weight.data, oracle(torch.nn.Conv2d(40, 60, 3).weight))
    assert np.abs(layer.bias.data).max() == pytest.approx(360**-0.5 if init == "torch" else 0, rel=0.1)


@pytest.mark.parametrize("name", ["rand", "randn"])
def test_noise(name):
    torch.manual_seed(0)
    assert_same_distribution(getattr(nn, name)(SHAPE, np.random.default_rng(0)).data, getattr(torch, name)(SHAPE))


def test_manual_seed_fixes_weights_and_dropout():
    def output(seed):
        nn.manual_seed(seed)
        return nn.Sequential(nn.Linear(2, 20), nn.Dropout())([1.0, 2.0]).tolist()

    first, again, other = (contextvars.copy_context().run(output, seed) for seed in (0, 0, 1))
    assert first == again != other


def test_bad_shapes_are_explained():
    with pytest.raises(ValueError, match=r"need a shape \(outputs, inputs"):
        nn.init.xavier_normal((3,))
    with pytest.raises(TypeError, match="a shape is one tuple"):
        nn.randn(2, 3)
