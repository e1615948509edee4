"""Schedules against torch's over whole runs, as scheduler objects and as a run's RunSchedule."""

import json
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from mlrun import nn, optim
from mlrun.config.options import OPTIONS, option_class
from mlrun.optim.run_schedule import RunSchedule
from mlrun.optim.schedules import PlateauRecord
from mlrun.settings import SettingError, build

LR, STEPS = 0.1, 60
CLASSES = {
    "constant": "ConstantLR",
    "step": "StepLR",
    "multistep": "MultiStepLR",
    "exponential": "ExponentialLR",
    "cosine": "CosineAnnealingLR",
    "onecycle": "OneCycleLR",
    "linear": "LinearLR",
    "polynomial": "PolynomialLR",
    "cosine_restarts": "CosineAnnealingWarmRestarts",
}
TIMED = [
    ("step", {"step_size": 4, "gamma": 0.7}),
    ("multistep", {"milestones": [7, 0, 3, 3], "gamma": 0.5}),
    ("exponential", {"gamma": 0.93}),
    ("cosine", {}),
    ("cosine", {"T_max": 7, "eta_min": 0.01}),
    ("onecycle", {}),
    ("onecycle", {"max_lr": 0.5, "pct_start": 0.45, "div_factor": 5, "final_div_factor": 3, "cycle_momentum": False}),
    ("onecycle", {"three_phase": True, "anneal_strategy": "linear", "base_momentum": 0.5, "max_momentum": 0.7}),
    ("onecycle", {"pct_start": 0.0, "total_steps": 70}),
    ("linear", {"start_factor": 0.5, "end_factor": 0.2, "total_iters": 6}),
    ("polynomial", {"power": 2.5, "total_iters": 40}),
    ("cosine_restarts", {"T_0": 4, "eta_min": 0.01}),
    ("cosine_restarts", {"T_0": 2, "T_mult": 3}),
]


def spelled_out(name, options, ticks):
    """With the arguments that a run would fill in."""
    defaults = {"cosine": {"T_max": ticks}, "onecycle": {"max_lr": LR, "total_steps": ticks}}
    return defaults.get(name, {"factor": 1.0} if name == "constant" else {}) | options


def torch_sgd():
    return torch.optim.SGD([torch.zeros(1)], LR)


def torch_series(make, ticks):
    optimizer = torch_sgd()
    scheduler, series = make(optimizer), []
    for _ in range(ticks):
        series.append((optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["momentum"]))
        optimizer.step()
        scheduler.step()
    return np.array(series)


def run_schedule(name, steps=STEPS, **options):
    return RunSchedule(build(option_class("scheduler", name), options), LR, steps, steps_per_epoch=7)


def test_every_schedule_is_tested():
    assert {name for name, _ in TIMED} | {"constant", "plateau", "wsd"} == OPTIONS["scheduler"].keys()


@pytest.mark.parametrize("rule", ["SGD", "Adam", "RMSprop"])
@pytest.mark.parametrize(("name", "options"), TIMED)
def test_schedulers_give_torchs_rates_and_weights(name, options, rule):
    options = spelled_out(name, options, STEPS)
    mine, other = nn.Parameter(np.ones(2)), torch.ones(2, dtype=torch.float64)
    ours, theirs = getattr(optim, rule)([mine], LR), getattr(torch.optim, rule)([other], LR)
    scheduler = getattr(optim, CLASSES[name])(ours, **options)
    oracle = getattr(lr_scheduler, CLASSES[name])(theirs, **options)
    for step, grad in enumerate(np.random.default_rng(0).normal(size=(STEPS, 2))):
        if step == 20:
            state, scheduler = scheduler.state_dict(), getattr(optim, CLASSES[name])(ours, **options)
            scheduler.load_state_dict(json.loads(json.dumps(state)))
        assert scheduler.get_last_lr() == pytest.approx(oracle.get_last_lr(), rel=1e-9)
        mine.grad, other.grad = grad, torch.tensor(grad)
        for each in (ours, theirs, scheduler, oracle):
            each.step()
    np.testing.assert_allclose(mine.data, other.numpy(), rtol=1e-9)


@pytest.mark.parametrize("warmup", [0, 1, 10])
@pytest.mark.parametrize("interval", ["step", "epoch"])
@pytest.mark.parametrize(("name", "options"), [*TIMED, ("constant", {})])
def test_a_timetable_gives_torchs_rates_and_momenta(name, options, interval, warmup):
    ticks = STEPS - warmup if interval == "step" else math.ceil(STEPS / 7)
    kind = getattr(lr_scheduler, CLASSES[name])
    series = torch_series(lambda optimizer: kind(optimizer, **spelled_out(name, options, ticks)), ticks)
    expected = np.concatenate([series[[0] * warmup], series]) if interval == "step" else series.repeat(7, 0)[:STEPS]
    if warmup > 1:
        ramp = torch_series(lambda optimizer: lr_scheduler.LinearLR(optimizer, 1 / warmup, 1, warmup - 1), STEPS)
        expected[:, 0] *= ramp[:, 0] / LR
    table = run_schedule(name, interval=interval, warmup_steps=warmup, **options)
    ours = [(rate, momentum or 0) for rate, momentum in map(table.at, range(STEPS))]
    np.testing.assert_allclose(ours, expected, rtol=1e-9, atol=1e-16)


@pytest.mark.parametrize("steps", [1, 2, 3, 4])
def test_very_short_cycles(steps):
    expected = torch_series(lambda optimizer: lr_scheduler.OneCycleLR(optimizer, LR, steps), steps)
    np.testing.assert_allclose([run_schedule("onecycle", steps).at(step) for step in range(steps)], expected, rtol=1e-9)


def test_a_peak_on_the_first_step_where_torch_divides_by_zero():
    assert run_schedule("onecycle", 10, pct_start=0.1).at(0) == pytest.approx((LR, 0.85))


@given(
    st.lists(st.sampled_from([-2.0, -1.9, -1.0, 0.0, 1.0, 1.1, 2.0, math.nan]), min_size=15, max_size=40),
    st.fixed_dictionaries(
        {
            "mode": st.sampled_from(["min", "max"]),
            "factor": st.sampled_from([0.1, 0.5]),
            "patience": st.integers(0, 3),
            "threshold": st.sampled_from([0.0, 0.15]),
            "threshold_mode": st.sampled_from(["rel", "abs"]),
            "cooldown": st.integers(0, 2),
            "min_lr": st.sampled_from([0.0, 0.004]),
            "eps": st.sampled_from([1e-8, 0.003]),
        }
    ),
)
def test_plateau(values, options):
    ours, theirs = optim.SGD([nn.Parameter(0.0)], LR), torch_sgd()
    scheduler, oracle = optim.ReduceLROnPlateau(ours, **options), lr_scheduler.ReduceLROnPlateau(theirs, **options)
    table, record = run_schedule("plateau", warmup_steps=4, **options), PlateauRecord()
    for step, value in enumerate(values):
        state, scheduler = scheduler.state_dict(), optim.ReduceLROnPlateau(ours, **options)
        scheduler.load_state_dict(json.loads(json.dumps(state, allow_nan=False)))
        scheduler.step(value)
        oracle.step(value)
        record = table.schedule.observe(record, value, options["mode"])
        assert ours.lr == theirs.param_groups[0]["lr"]
        assert table.at(step, record.reductions)[0] == pytest.approx(ours.lr * min(1, (step + 1) / 4), rel=1e-12)


def test_a_rate_that_runs_away_becomes_infinite():
    assert run_schedule("exponential", 2000, gamma=2, interval="step").at(1999)[0] == math.inf


@pytest.mark.parametrize(
    ("name", "options", "notice"),
    [
        ("onecycle", {}, "sets the optimizer's momentum"),
        ("onecycle", {"max_lr": 1, "cycle_momentum": False}, "optimizer.lr is not used"),
        ("step", {"step_size": 9}, "never reached: the run lasts 9 epochs"),
        ("multistep", {"milestones": [2, 9]}, "Not all of scheduler.milestones"),
        ("cosine", {"T_max": 30}, "rises again"),
    ],
)
def test_settings_that_do_less_than_they_seem_are_announced(name, options, notice):
    (said,) = run_schedule(name, **options).notices()
    assert notice in said


def test_an_ordinary_timetable_needs_no_notice():
    table = run_schedule("step", step_size=8, warmup_steps=5)
    assert (table.notices(), str(table)) == ([], "step schedule by epoch after 5 warm-up steps")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("cosine", {"warmup_steps": STEPS}, "leaves nothing"),
        ("cosine", {"t_max": 3}, "T_max"),
        ("onecycle", {"total_steps": 59}, "the run lasts 60 steps"),
        ("onecycle", {"three_phase": True, "pct_start": 0.5}, "below 0.5"),
        ("step", {}, "step_size is missing"),
        ("plateau", {"interval": "epoch"}, "counts validations"),
        ("plateau", {"factor": 1}, "below 1"),
    ],
)
def test_bad_settings_are_explained(name, options, message):
    with pytest.raises(SettingError, match=message):
        run_schedule(name, **options)


def test_scheduler_objects_explain_misuse():
    optimizer = optim.SGD([nn.Parameter(0.0)])
    scheduler = optim.OneCycleLR(optimizer, LR, 1)
    scheduler.step()
    with pytest.raises(ValueError, match="raise total_steps"):
        scheduler.step()
    with pytest.raises(ValueError, match="belong to a run's config"):
        optim.OneCycleLR(optimizer, LR, 10, warmup_steps=2)
