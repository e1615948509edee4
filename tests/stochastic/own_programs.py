"""Programs as a user would write them. Tests copy this file beside a config."""

import asyncio
import math
import os
import random
import threading
from pathlib import Path

import numpy as np

from mlrun import nn
from mlrun import stochastic as sg
from mlrun.models.programs import NegativeELBO, NormalFit, PoissonTarget, ShortCorridor


class Heads(nn.Module):
    def __init__(self):
        self.body = nn.Linear(2, 3, init="torch")

    def forward(self, x, offset):
        out = self.body(x).tanh()
        return {"logits": out[:, :2], "mean": out[:, 2] + offset}


class Mixed(sg.Program):
    """Branches, both estimators, modules in series, and tasks within the rollout."""

    def __init__(self):
        self.encoder, self.heads = sg.ModuleOp(nn.Linear(2, 2)), sg.ModuleOp(Heads())
        self.offset, self.choose, self.normal = sg.ParamOp(0.5), sg.Categorical(), sg.Normal()
        self.total = sg.TensorOp(lambda terms, wrong: sum((term - 1) ** 2 for term in terms) + wrong)
        self.service = sg.FxnOp(self.wait)

    async def wait(self, value):
        await asyncio.sleep(random.SystemRandom().random() * float(os.environ.get("DELAY", 0)))
        return value

    @sg.compute_graph()
    async def branch(self, key, x):
        await self.service(key)
        out = await self.heads(await self.encoder(x * (key + 1)), offset=await self.offset())
        choice = await self.service(await self.choose(logits=out["logits"], key=key))
        return await self.normal(out["mean"], 0.3, key=key), choice.value

    async def rollout(self):
        x = sg.rng().normal(size=2)
        done = await asyncio.gather(*(self.branch(key, x) for key in range(2 + (x[0] > 0))))
        wrong = sum(choice for _, choice in done)
        return {"loss": await self.total([term for term, _ in done], wrong), "wrong": wrong}


class Flaky(PoissonTarget):
    """While the file `fault` exists, its service does what that says, once the rate has passed 7."""

    def __init__(self):
        super().__init__(5.0, 10)
        self.service, self.idle = sg.FxnOp(self.serve), sg.FxnOp(lambda: None)

    async def serve(self, fault):
        if fault == "raise":
            raise ConnectionError("the service is down")
        if fault == "exit":
            raise SystemExit(3)
        if fault == "wait":
            await asyncio.Event().wait()
        if fault == "thread":
            await asyncio.to_thread(threading.Event().wait)
        if fault == "block":
            threading.Event().wait()

    async def rollout(self):
        result = await super().rollout()
        failing = result["rate"] > 7 and result["loss"] > 4 and Path("fault").exists()
        fault = Path("fault").read_text() if failing else ""
        await self.service(fault)
        while fault == "spin":
            await self.idle()
        return result | ({"loss": math.nan} if fault == "nan" else {})


class Crowd(PoissonTarget):
    """Logs the most rollouts that have been waiting at once."""

    def __init__(self):
        super().__init__(5.0, 10)
        self.now = self.most = 0

    async def rollout(self):
        self.now += 1
        await asyncio.sleep(0)
        self.most, self.now = max(self.most, self.now), self.now - 1
        return await super().rollout() | {"most": self.most}


class Mistaken(sg.Program):
    def __init__(self, mistake):
        self.mistake, self.weight, self.normal = mistake, sg.ParamOp(0.0), sg.Normal()
        self.box, self.square = sg.FxnOp(abs), sg.TensorOp(lambda x: x * x)
        layers = {"dropout": nn.Dropout(0.5), "batch_norm": nn.BatchNorm1d(2), "mixes": lambda x: x - x.mean(0)}
        if mistake in (*layers, "shapes", "uncalled"):
            self.net = sg.ModuleOp(nn.Sequential(nn.Linear(2, 2), layers.get(mistake, nn.Tanh())))
        if mistake == "unwrapped":
            self.layers = [nn.Linear(1, 1)]

    async def rollout(self):
        z = await self.normal(await (sg.ParamOp(1.0) if self.mistake == "stray" else self.weight)(), 1.0)
        if self.mistake in ("dropout", "mixes"):
            await sg.Bernoulli()(logits=await self.net([1.0, 2.0]))
        if self.mistake == "shapes":
            await sg.Bernoulli()(logits=await self.net(np.ones((1 + (z.value > 0), 2))))
        loss = await (self.box if self.mistake == "black_box" else self.square)(z)
        wrong = {"value": loss.value, "none": None, "no_loss": {"cost": loss}, "reserved": {"loss": loss, "lr": 1}}
        return wrong.get(self.mistake, loss)


class ScaledPoisson(sg.Poisson):
    def __init__(self, factor):
        self.factor = factor

    def score(self, value, /, **parameters):
        return {name: self.factor * each for name, each in super().score(value, **parameters).items()}


class OwnSampler(ScaledPoisson):
    """Its outcomes cannot be listed, so it is tested by sampling."""

    def sample(self, rng, /, rate=None, *, log_rate=None):
        return rng.poisson(math.exp(log_rate))


def scaled_poisson(factor=1.0, listable=True):
    program = PoissonTarget(5.0, 10)
    program.count = (ScaledPoisson if listable else OwnSampler)(factor)
    return program


class LeakyPoisson(sg.Op):
    """Adds the incoming gradient to its score, as if the count followed the rate smoothly."""

    async def forward(self, rate):
        return sg.rng().poisson(max(rate, 0.01))

    @classmethod
    def backward(cls, ctx, input_args, input_kwargs, grad_output, call_id):
        score = ctx.get(call_id, "output").value / max(input_kwargs["rate"], 0.01) - 1
        return [], {"rate": ctx.get(call_id, "weight") * score + grad_output}


class Distance(sg.Op):
    async def forward(self, count):
        return abs(count - 10)

    @classmethod
    def backward(cls, ctx, input_args, input_kwargs, grad_output, call_id):
        return [], {"count": 0.0}


class Series(sg.Program):
    """One count is the rate of the next."""

    def __init__(self, leaky):
        self.rate, self.distance = sg.ParamOp(5.0), Distance()
        self.first, self.second = (LeakyPoisson() if leaky else sg.Poisson() for _ in "ab")

    async def rollout(self):
        return await self.distance(await self.second(await self.first(await self.rate())))

    def expected_loss(self):
        def chances(rate):
            return np.array([math.exp(k * math.log(rate) - rate - math.lgamma(k + 1)) for k in range(120)])

        return chances(self.rate.value) @ [chances(max(k, 0.01)) @ abs(np.arange(120) - 10) for k in range(120)]


class FaultyELBO(NegativeELBO):
    factor, entropy = 1.0, True

    @classmethod
    def backward(cls, ctx, input_args, input_kwargs, grad_output, call_id):
        grads = super().backward(ctx, input_args, input_kwargs, grad_output * ctx.op.factor, call_id)[1]
        return [], grads if ctx.op.entropy else grads | {"log_std": 0.0}


def faulty_fit(factor=1.0, entropy=True):
    program = NormalFit((1.0, 2.0, 3.0), 0.0, 1.0, "pathwise")
    program.negative_elbo = FaultyELBO((1.0, 2.0, 3.0))
    program.negative_elbo.factor, program.negative_elbo.entropy = factor, entropy
    return program


class NoisyLoss(PoissonTarget):
    """Its noise comes from outside mlrun's streams, and drowns the gradient."""

    async def rollout(self):
        return (await super().rollout())["loss"] + np.random.normal(0, 1000)


class Bandit(sg.Program):
    def __init__(self):
        self.policy, self.choose = (
            sg.ModuleOp(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 3))),
            sg.Categorical(),
        )

    async def rollout(self):
        first = await self.choose(logits=await self.policy([1.0, 0.0, -1.0]))
        second = await self.choose(logits=await self.policy(np.eye(3)[first.value]))
        return (first.value - 2 * second.value) ** 2


def short_corridor():
    return ShortCorridor(0.3, 8)


class Unlistable(sg.Program):
    def __init__(self, factor):
        self.log_rate, self.count = sg.ParamOp(1.6), ScaledPoisson(factor)

    async def rollout(self):
        return abs((await self.count(log_rate=await self.log_rate())).value - sg.rng().normal(10, 1))


class Threshold(sg.Program):
    """The pathwise gradient cannot see the jump."""

    def __init__(self):
        self.mean, self.normal = sg.ParamOp(0.0), sg.Normal()
        self.loss = sg.TensorOp(lambda z, jump: z + jump)

    async def rollout(self):
        z = await self.normal(await self.mean(), 1.0)
        return await self.loss(z, 3 * (z.value > 0))
