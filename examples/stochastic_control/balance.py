"""A neural policy learns to balance a pole on a cart. The simulator is awaited, as a remote one would be."""

import asyncio
import math

import numpy as np

from mlrun import nn
from mlrun.stochastic import Categorical, FxnOp, ModuleOp, Program, rng

GRAVITY, CART_MASS, POLE_MASS, HALF_LENGTH, PUSH, TICK = 9.8, 1.0, 0.1, 0.5, 10.0, 0.02
LIMITS = np.array([2.4, 2.0, math.radians(12), 2.0])  # of position, speed, angle and spin; they scale the inputs


async def simulate(state, action, latency):
    """The state a tick later. No gradient passes through here, so it could be any service."""
    await asyncio.sleep(latency)
    _, speed, angle, spin = state
    sin, cos, mass = math.sin(angle), math.cos(angle), CART_MASS + POLE_MASS
    shove = ((PUSH if action else -PUSH) + POLE_MASS * HALF_LENGTH * spin**2 * sin) / mass
    torque = (GRAVITY * sin - cos * shove) / (HALF_LENGTH * (4 / 3 - POLE_MASS * cos**2 / mass))
    return state + TICK * np.array([speed, shove - POLE_MASS * HALF_LENGTH * torque * cos / mass, spin, torque])


class Balance(Program):
    def __init__(self, hidden=16, max_ticks=100, latency=0.0):
        self.policy = ModuleOp(nn.Sequential(nn.Linear(4, hidden), nn.Tanh(), nn.Linear(hidden, 2, init="torch")))
        self.choose = Categorical()
        self.simulator = FxnOp(simulate)
        self.max_ticks, self.latency = max_ticks, latency

    async def rollout(self):
        state, ticks = rng().uniform(-0.05, 0.05, 4), 0
        while ticks < self.max_ticks and abs(state[0]) < LIMITS[0] and abs(state[2]) < LIMITS[2]:
            action = await self.choose(logits=await self.policy(state / LIMITS))
            state = (await self.simulator(state, action, self.latency)).value
            ticks += 1
        return {"loss": -ticks / self.max_ticks, "ticks": ticks}
