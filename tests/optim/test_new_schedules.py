"""wsd, linear, polynomial and cosine_restarts against transformers' schedules, with their warm-up."""

import pytest
import torch
from transformers import optimization

from mlrun.optim.run_schedule import RunSchedule
from mlrun.optim.schedules import CosineRestarts, Linear, Polynomial, WarmupStableDecay
from mlrun.settings import SettingError

LR, WARMUP, TOTAL = 0.3, 10, 110


def wsd(decay, **options):
    return lambda optimizer: optimization.get_wsd_schedule(optimizer, WARMUP, decay, TOTAL, **options)


@pytest.mark.parametrize(
    ("kind", "options", "make"),
    [
        (WarmupStableDecay, {}, wsd(22, decay_type="linear")),
        (WarmupStableDecay, {"decay_fraction": 0.5, "decay_type": "1-sqrt"}, wsd(55, decay_type="1-sqrt")),
        (WarmupStableDecay, {"decay_steps": 7, "decay_type": "cosine", "min_lr_ratio": 0.1}, wsd(7, min_lr_ratio=0.1)),
        (Linear, {}, lambda each: optimization.get_linear_schedule_with_warmup(each, WARMUP, TOTAL)),
        (
            Polynomial,
            {"power": 2.5, "eta_min": 0.01},
            lambda each: optimization.get_polynomial_decay_schedule_with_warmup(each, WARMUP, TOTAL, 0.01, 2.5),
        ),
        (
            CosineRestarts,
            {},
            lambda each: optimization.get_cosine_with_hard_restarts_schedule_with_warmup(each, WARMUP, TOTAL, 3),
        ),
    ],
)
def test_the_rates_after_warm_up_are_those_of_transformers(kind, options, make):
    (factor,) = make(torch.optim.SGD([torch.zeros(1)], LR)).lr_lambdas
    schedule, steps = RunSchedule(kind(warmup_steps=WARMUP, **options), LR, TOTAL, 11), range(WARMUP, TOTAL)
    assert [schedule.at(step)[0] for step in steps] == pytest.approx([LR * factor(step) for step in steps], abs=1e-14)


def test_growing_cycles_fill_the_run():
    schedule = CosineRestarts(T_mult=2)
    assert [tick for tick in range(70) if schedule.rate(tick, LR, 70) == LR] == [0, 10, 30]


@pytest.mark.parametrize("options", [{}, {"decay_steps": 7}])
def test_a_longer_wsd_run_has_the_same_rates_up_to_the_branch(options):
    short, long = (RunSchedule(WarmupStableDecay(warmup_steps=5, **options), LR, total, 10) for total in (50, 90))
    assert short.branch_step == 50 - options.get("decay_steps", 10)
    same = [short.at(step) == long.at(step) for step in range(50)]
    assert all(same[: short.branch_step]) and not any(same[short.branch_step + 1 :])
    assert not short.follows_length


def test_a_decay_that_overlaps_the_warm_up_is_refused():
    with pytest.raises(SettingError, match="decay before its warm-up ends, in a run of 50 steps"):
        RunSchedule(WarmupStableDecay(warmup_steps=20, decay_steps=31), LR, 50, 10)
