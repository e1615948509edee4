"""Any settings of a schedule give torch's rates and momenta, at every step of a run."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from mlrun.config.options import option_class
from mlrun.optim.run_schedule import RunSchedule
from mlrun.settings import build

GAMMA, SHARE, FACTOR = st.floats(0.05, 1.2), st.floats(0.01, 0.99), st.floats(0.5, 1e5)
SETTINGS = {
    "step": (lr_scheduler.StepLR, {"step_size": st.integers(1, 12), "gamma": GAMMA}),
    "multistep": (lr_scheduler.MultiStepLR, {"milestones": st.lists(st.integers(0, 40), max_size=5), "gamma": GAMMA}),
    "exponential": (lr_scheduler.ExponentialLR, {"gamma": GAMMA}),
    "cosine": (lr_scheduler.CosineAnnealingLR, {"T_max": st.integers(1, 50), "eta_min": st.floats(0, 0.1)}),
    "onecycle": (
        lr_scheduler.OneCycleLR,
        {
            **dict.fromkeys(("max_lr", "pct_start", "base_momentum", "max_momentum"), SHARE),
            **dict.fromkeys(("div_factor", "final_div_factor"), FACTOR),
            **dict.fromkeys(("three_phase", "cycle_momentum"), st.booleans()),
            "total_steps": st.integers(30, 60),
            "anneal_strategy": st.sampled_from(["cos", "linear"]),
        },
    ),
}


@pytest.mark.parametrize("examples", [25, pytest.param(2_000, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", SETTINGS)
def test_a_schedule(name, examples):
    theirs, strategies = SETTINGS[name]

    @settings(max_examples=examples)
    @given(st.fixed_dictionaries(strategies), st.floats(1e-5, 10), st.integers(1, 30), st.integers(1, 3))
    def compare(options, lr, ticks, per_tick):
        if name == "onecycle":  # torch divides by zero where a phase has no length
            options["pct_start"] /= 2 if options["three_phase"] else 1
            assume(options["pct_start"] * options["total_steps"] != 1)
        schedule = build(option_class("scheduler", name), options | {"interval": "step" if per_tick == 1 else "epoch"})
        run_schedule = RunSchedule(schedule, lr, ticks * per_tick, per_tick)
        optimizer = torch.optim.SGD([torch.zeros(1)], lr)
        scheduler, (group,) = theirs(optimizer, **options), optimizer.param_groups
        for tick in range(ticks):
            for step in range(tick * per_tick, (tick + 1) * per_tick):
                ours = [value or 0 for value in run_schedule.at(step)]
                np.testing.assert_allclose(ours, (group["lr"], group["momentum"]), rtol=1e-9, atol=1e-12)
            optimizer.step()
            scheduler.step()

    compare()
