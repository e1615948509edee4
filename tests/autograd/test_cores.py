"""Kernels over several chunks and threads."""

import os
import sys
import threading

import numpy as np
import pytest
import threadpoolctl
import torch
from torch.nn import functional

from mlrun import nn
from mlrun.autograd import Tensor
from mlrun.autograd.primitives import PRIMITIVES, convolution, windows
from mlrun.autograd.primitives.cores import spread, using_cores
from mlrun.autograd.tracing import trace

IMAGES = (7, 6, 12, 10)


def graph_of(layer, shape):
    def record(tracer):
        for path, parameter in layer.named_parameters():
            tracer.declare(path, parameter)
        return {"out": layer(tracer.declare("x", Tensor(np.zeros(shape, "float32"))))}

    return [trace(record)]


def threads(count):
    return using_cores(count, graph_of(nn.Conv2d(6, 2, 3), IMAGES))


def conv(groups, stride=1):
    attrs = {"stride": (stride, stride), "padding": (1, 1), "dilation": (1, 1), "groups": groups}
    return "conv2d", functional.conv2d, [(12, 6 // groups, 3, 3), (12,)], attrs


def pool(name, kernel, stride, padding):
    def theirs(x, kernel, stride, padding):
        return getattr(functional, name)(x, kernel, stride, padding)

    return name, theirs, [], {"kernel": (kernel, kernel), "stride": (stride, stride), "padding": (padding, padding)}


def batch_norm(x, weight, bias, eps):
    return functional.batch_norm(x, None, None, weight, bias, training=True, eps=eps)


CASES = [
    *(conv(groups, stride) for groups in (1, 2, 6) for stride in (1, 2)),
    *(pool(name, *window) for name in ("max_pool2d", "avg_pool2d") for window in ((2, 2, 0), (3, 2, 1), (2, 3, 0))),
    ("batch_norm", batch_norm, [(6,), (6,)], {"eps": 1e-5}),
]


@pytest.mark.parametrize("chunk_bytes", [2**10, 2**14, 2**17])
@pytest.mark.parametrize(("name", "theirs", "shapes", "attrs"), CASES)
def test_chunks_match_torch_and_threads_change_no_bit(monkeypatch, chunk_bytes, name, theirs, shapes, attrs):
    monkeypatch.setattr(windows, "CHUNK_BYTES", chunk_bytes)
    rng = np.random.default_rng(0)
    inputs = [rng.normal(size=shape).round(1) for shape in (IMAGES, *shapes)]  # rounded, for ties
    leaves = [torch.tensor(each, requires_grad=True) for each in inputs]
    expected = theirs(*leaves, **attrs)
    grad = rng.normal(size=expected.shape)
    expected.backward(torch.tensor(grad))
    results, cuts, module = [], [], sys.modules[PRIMITIVES[name].forward.__module__]
    monkeypatch.setattr(module, "spread", lambda work, chunks: cuts.append(len(chunks)) or spread(work, chunks))
    for count in (1, 3):
        with threads(count):
            out, kept = PRIMITIVES[name].run(inputs, attrs)
            results.append([out, *PRIMITIVES[name].pull(grad, [True] * len(inputs), kept, inputs, attrs)])
    assert max(cuts) > 1 or chunk_bytes > 2**10  # or no second thread had any work
    for alone, shared, reference in zip(*results, [expected.detach(), *(each.grad for each in leaves)], strict=True):
        np.testing.assert_array_equal(alone, shared)
        np.testing.assert_allclose(alone, reference, rtol=0, atol=1e-11)


@pytest.mark.parametrize("channels", [2, 8])
def test_a_tile_cut_into_several_products(channels):
    rng = np.random.default_rng(0)
    x, weight = (Tensor(rng.normal(size=s), requires_grad=True) for s in ((4, channels, 20, 20), (64, channels, 3, 3)))
    assert convolution._block(4 * 20 * 20, weight.size) < 4 * 20 * 20
    out = x._op("conv2d", weight, stride=(1, 1), padding=(1, 1), dilation=(1, 1), groups=1)
    (out * out).sum().backward()
    leaves = [torch.tensor(each.data, requires_grad=True) for each in (x, weight)]
    functional.conv2d(*leaves, padding=1).square().sum().backward()
    for ours, theirs in zip((x, weight), leaves, strict=True):
        np.testing.assert_allclose(ours.grad, theirs.grad, rtol=0, atol=1e-8)


@pytest.mark.parametrize("layer", [nn.Conv2d(6, 2, 3, groups=2), nn.MaxPool2d(2), nn.AvgPool2d(2)])
def test_a_batch_of_no_images(layer):
    x = Tensor(np.zeros((0, *IMAGES[1:]), "float32"), requires_grad=True)
    layer(x).sum().backward()
    assert x.grad.shape == x.shape


def on_both_threads(work):
    """Neither chunk can end before the other has begun."""
    barrier = threading.Barrier(2, timeout=60)
    return spread(lambda chunk: (barrier.wait(), work())[1], range(2))


def test_helpers_work_under_the_callers_error_state_and_end_with_the_block():
    before = set(threading.enumerate())
    with threads(2), np.errstate(over="ignore"):
        assert len(set(on_both_threads(threading.get_ident))) == 2
        assert on_both_threads(lambda: np.geterr()["over"]) == ["ignore"] * 2
    assert set(threading.enumerate()) <= before


def test_a_helpers_error_reaches_the_caller():
    caller = threading.get_ident()
    with threads(2), pytest.raises(ZeroDivisionError):
        on_both_threads(lambda: 1 / (threading.get_ident() == caller))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_works_alone():
    with threads(2):
        on_both_threads(int)
        if not (child := os.fork()):
            os._exit(sum(spread(abs, [-1, -2, -4])))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def test_blas_has_the_threads_unless_convolutions_do():
    def blas():
        return {each["num_threads"] for each in threadpoolctl.threadpool_info() if each["user_api"] == "blas"}

    with using_cores(2, graph_of(nn.Linear(4, 4), (2, 4))):
        assert blas() == {2}
    with threads(2):
        assert blas() == {1}
