import csv
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from mlrun.experiment.significance import versus
from mlrun.reporting.importance import importance


def by_seed(values):
    return {(seed, 0): float(value) for seed, value in enumerate(values)}


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(2, 60), st.integers(0, 2**32), st.sampled_from([1e-9, 1, 1e9]))
def test_intervals_and_p_values_agree_with_scipy(pairs, seed, scale):
    row, baseline = np.random.default_rng(seed).normal(size=(2, pairs)) * scale
    (found,) = versus([by_seed(row)], by_seed(baseline), "min", picked_by_score=False)
    expected = stats.ttest_rel(row, baseline)
    assert (found.low, found.high) == pytest.approx(expected.confidence_interval(), rel=1e-9, abs=0)
    assert found.p_value == pytest.approx(expected.pvalue, abs=1e-12)
    assert (found.pairs, found.wins) == (pairs, (row < baseline).sum())


def false_alarms(seeds, rows, picked, trials):
    """The share of comparisons, and of whole tables, in which equal settings are called different."""
    random, called = np.random.default_rng([seeds, rows]), []
    for _ in range(trials):
        scores = random.normal(size=(rows, seeds)) + 3 * random.normal(size=seeds)
        first, *others = map(by_seed, scores[scores.mean(axis=1).argsort()] if picked else scores)
        called.append([each.verdict != "unclear" for each in versus(others, first, "min", picked)])
    return np.mean(called), np.any(called, axis=1).mean()


@pytest.mark.parametrize("trials", [100, pytest.param(4000, marks=pytest.mark.long)])
@pytest.mark.parametrize("picked", [True, False])
@pytest.mark.parametrize("rows", [2, 20])
@pytest.mark.parametrize("seeds", [3, 5, 10])
def test_equal_settings_are_seldom_called_different(seeds, rows, picked, trials):
    # With two rows the test's size is exactly 5%, so the simulation's own noise has to be allowed for.
    limit = stats.binom.ppf(0.999, trials, 0.05) / trials
    comparisons, tables = false_alarms(seeds, rows, picked, trials)
    assert tables <= limit
    assert rows == 2 or comparisons <= 0.05


def test_holm_steps_down_and_a_picked_baseline_counts_every_pair():
    noise = np.array([-1, 0, 1, -1, 0, 1]) / np.sqrt(0.8 / 6)  # a standard error of 1
    rows = [by_seed(noise + stats.t.isf(p / 2, 5)) for p in (0.012, 0.024, 0.04)]
    assert [each.verdict for each in versus(rows, by_seed(0 * noise), "max", False)] == ["better"] * 3
    assert [each.verdict for each in versus(rows[1:] * 2, by_seed(0 * noise), "max", False)] == ["unclear"] * 4
    assert [each.verdict for each in versus(rows, by_seed(0 * noise), "min", True)] == ["unclear"] * 3


def test_the_seeds_asked_for_give_a_verdict_about_four_times_in_five():
    (found,) = versus([by_seed([-0.5, 0.5, 1.5])], by_seed([0, 0, 0]), "max", False)
    gaps = np.random.default_rng(0).normal(0.5, 1, size=(3 + found.more_seeds, 4000))
    assert 0.75 < (stats.ttest_1samp(gaps, 0).pvalue < 0.05).mean() < 0.86


def test_rows_without_two_shared_seeds_or_any_difference_are_unclear():
    rows = [{(7, 0): 3.0}, {(0, 0): 9.0}, by_seed([1, 2])]
    found = versus(rows, by_seed([1, 2]), "min", False)
    assert [(each.difference, each.low, each.pairs, each.verdict, each.more_seeds) for each in found] == [
        (1.5, None, 0, "unclear", None),
        (8, None, 1, "unclear", None),
        (0, 0, 2, "unclear", None),
    ]


def test_importance_is_the_eta_squared_of_kruskal_and_wallis():
    random = np.random.default_rng(0)
    values = np.repeat([1, 2, 3], 12)
    scores = (values + random.normal(size=36)).round(1)
    h = stats.kruskal(*scores.reshape(3, 12)).statistic
    assert importance(values.tolist(), scores.tolist()) == pytest.approx((h - 2) / 33)
    rate, idle = random.uniform(-1, 1, size=(2, 100)).tolist()
    assert importance(rate, np.square(rate).tolist()) > 0.8
    assert importance(idle, np.square(rate).tolist()) < 0.1
    assert importance(["a", "b"], [1, 2]) is None


def test_compare_and_the_sweep_pair_runs_by_seed(cli):
    swept = ["conf=digits_mlp", "optimizer.lr=1e-5,1e-2,1.0001e-2", "seed=0,1,2", "trainer.max_steps=30"]
    sweep = cli("sweep", *swept, "--json")
    scores = np.reshape([trial["best"]["metrics"]["val/loss"] for trial in sweep["trials"]], (3, 3))
    best, *others = cli("compare", "--json")["rows"]
    assert "versus" not in best
    expected = stats.ttest_rel(scores[0], scores[scores.mean(axis=1).argmin()]).confidence_interval()
    for found in (others[1]["versus"], sweep["leaderboard"][2]["versus"]):
        assert (found["low"], found["high"], found["pairs"]) == pytest.approx((*expected, 3))
        assert found["verdict"] == "worse"
    assert "against rank 1" in cli("show", "latest").stdout

    rows = cli("compare", "--baseline", "t0001", "--metric", "val/accuracy", "--json")["rows"]
    assert [row["versus"]["difference"] > 0.3 for row in rows if "versus" in row] == [True, True]
    table = list(csv.DictReader(io.StringIO(cli("compare", "--baseline", "latest/t0001", "--format", "csv").stdout)))
    assert [row["verdict"] for row in table] == ["better", "better", ""]
    assert [row["wins"] for row in table] == ["3", "3", ""]


def test_a_winner_of_single_runs_is_called_untested(cli):
    assert "may be luck" in cli("sweep", "conf=digits_mlp", "optimizer.lr=1e-3,1e-2", "trainer.max_steps=2").stderr
    assert "may be luck" in cli("compare").stderr


def test_the_seeds_that_picked_a_winner_do_not_vouch_for_it(cli):
    script = ["--", "echo", "val_loss={rate}{seed}"]
    sweep = cli("sweep", "rate=0.1,0.2", "seed=0,1,2", "sweep.confirm=2", "--json", *script)
    rows = cli("compare", "--json")["rows"]
    assert [(len(row["runs"]), row.get("versus", {}).get("pairs")) for row in rows] == [
        (2, None),
        (2, 2),
        (3, None),
        (3, 3),
    ]
    assert rows[0]["metrics"]["val/loss"]["mean"] == pytest.approx(sweep["best"]["mean"])
    assert " rate " in cli("compare", "--where", "rate<0.3").stdout
