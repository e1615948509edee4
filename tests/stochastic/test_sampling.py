import asyncio
import math

import numpy as np
import pytest
import torch
from torch import distributions

from mlrun.stochastic import (
    Bernoulli,
    Categorical,
    ConfigOp,
    FxnOp,
    Normal,
    Poisson,
    TensorOp,
    compute_batch_grads,
    compute_graph,
    rng,
)

pytestmark = pytest.mark.asyncio

CASES = [
    (Bernoulli(), {"probs": 0.3}, distributions.Bernoulli),
    (Bernoulli(), {"probs": [0.3, 0.9, 0.5]}, distributions.Bernoulli),
    (Bernoulli(), {"logits": np.array([-1.0, 2.0])}, distributions.Bernoulli),
    (Categorical(), {"probs": [1.0, 2.0, 5.0]}, distributions.Categorical),
    (Categorical(), {"logits": np.array([[0.0, 1.0, -math.inf], [2.0, 0.0, 1.0]])}, distributions.Categorical),
    (Poisson(), {"rate": 3.5}, distributions.Poisson),
    (Poisson(), {"log_rate": np.array([0.0, 2.0])}, lambda log_rate: distributions.Poisson(log_rate.exp())),
    (Normal("score"), {"mean": 1.0, "std": np.array([0.5, 2.0])}, lambda mean, std: distributions.Normal(mean, std)),
    (
        Normal("score"),
        {"mean": [1.0, 2.0], "log_std": 0.3},
        lambda mean, log_std: distributions.Normal(mean, log_std.exp()),
    ),
]


def tensors(parameters):
    return {name: torch.tensor(value, dtype=float, requires_grad=True) for name, value in parameters.items()}


@pytest.mark.parametrize(("op", "parameters", "reference"), CASES)
async def test_the_score_is_torchs_and_the_incoming_gradient_is_discarded(op, parameters, reference):
    for seed in range(4):
        async with compute_graph(seed=seed):
            given = {name: await ConfigOp(value)() for name, value in parameters.items()}
            sample = await op(**given, key="a")
        sample.compute_grads(123.0)
        theirs = tensors(parameters)
        reference(**theirs).log_prob(torch.tensor(sample.value, dtype=float)).sum().backward()
        for name in parameters:
            np.testing.assert_allclose(given[name].grad, theirs[name].grad, atol=1e-12)
        # log_prob may leave out a constant, so its change is compared.
        both = parameters, {name: np.multiply(value, 0.9) for name, value in parameters.items()}
        ours = [op.log_prob(sample.value, **each) for each in both]
        torchs = [reference(**tensors(each)).log_prob(torch.tensor(sample.value, dtype=float)).sum() for each in both]
        assert ours[0] - ours[1] == pytest.approx((torchs[0] - torchs[1]).item(), abs=1e-9)


@pytest.mark.parametrize(("op", "parameters", "reference"), CASES)
async def test_samples_have_the_right_mean_and_spread(op, parameters, reference):
    async with compute_graph(seed=0):
        samples = np.array([(await op(**parameters)).value for _ in range(2000)])
    torch.manual_seed(0)
    theirs = reference(**tensors(parameters)).sample((50_000,)).double().numpy()
    assert (abs(samples.mean(0) - theirs.mean(0)) < 4 * theirs.std(0) / math.sqrt(2000)).all()
    np.testing.assert_allclose(samples.std(0), theirs.std(0), rtol=0.1)


@pytest.mark.parametrize("spread", ["std", "log_std"])
async def test_the_pathwise_gradient_is_that_of_the_sample_with_its_noise_held(spread):
    async def loss(mean, scale):
        async with compute_graph(seed=3):
            given = await ConfigOp(mean)(), await ConfigOp(scale)()
            return *given, await TensorOp(lambda z: (z**3).sum())(await Normal()(given[0], **{spread: given[1]}))

    mean, scale, result = await loss(np.array([1.0, 2.0]), 0.7)
    result.compute_grads(1.0)
    for grad, move in ((mean.grad[1], (np.array([0, 1e-6]), 0)), (scale.grad, (0, 1e-6))):
        ahead = (await loss(mean.value + move[0], scale.value + move[1]))[2]
        assert grad == pytest.approx((ahead.value - result.value) / 1e-6, rel=1e-4)


@pytest.mark.parametrize("baseline", ["leave_one_out", "none"])
async def test_one_pass_carries_both_terms(baseline):
    async def rollout(seed):
        async with compute_graph(seed=seed):
            rate = await ConfigOp(4.0)()
            count = await Poisson()(rate)
            return rate, count.value, await TensorOp(lambda r: r * r * count.value)(rate)

    batch = await asyncio.gather(*map(rollout, range(4)))
    compute_batch_grads([loss for *_, loss in batch], baseline)
    total = sum(loss.value for *_, loss in batch)
    for rate, count, loss in batch:
        others = (total - loss.value) / 3 if baseline == "leave_one_out" else 0
        assert rate.grad == pytest.approx((8 * count + (loss.value - others) * (count / 4 - 1)) / 4)


async def test_streams_go_by_seed_name_and_key_and_not_by_order():
    normal, noise = Normal(), FxnOp(lambda: rng().random())

    async def draws(seed, keys):
        async with compute_graph(seed=seed):
            results = await asyncio.gather(*(normal(0.0, 1.0, key=key) for key in keys))
            return {key: each.value for key, each in zip(keys, results, strict=True)} | {"own": (await noise()).value}

    first = await draws(0, [0, "0", (0, 1)])
    assert first == await draws(0, [(0, 1), "0", 0])
    assert len({*first.values(), *(await draws(1, [0])).values()}) == 6
    with pytest.raises(RuntimeError, match="its own key"):
        await draws(0, [None, None])


@pytest.mark.parametrize(
    ("op", "parameters", "message"),
    [
        (Bernoulli(), {"probs": [0.5, 1.5]}, "from 0 to 1.*not 1.5"),
        (Bernoulli(), {"logits": math.nan}, "not nan"),
        (Bernoulli(), {"probs": 0.5, "logits": 0.0}, "either probs or logits"),
        (Categorical(), {"probs": [0.0, 0.0]}, "sum of probs"),
        (Categorical(), {"logits": [math.nan, 0.0]}, "finite"),
        (Categorical(), {"logits": 1.0}, "each choice"),
        (Poisson(), {"rate": -1}, "not -1"),
        (Poisson(), {"log_rate": 1000.0}, "the rate must be"),
        (Normal(), {"mean": 0.0, "std": 0.0}, "std must be above 0"),
    ],
)
async def test_bad_parameters_are_refused(op, parameters, message):
    with pytest.raises((ValueError, TypeError), match=message):
        await op(**parameters)
