import json
import math
from pathlib import Path

import pytest

from mlrun.config.schema import load_config
from mlrun.config.user_code import importing_from
from mlrun.stochastic.estimators import BASELINES
from mlrun.tasks.assemble import assemble
from mlrun.tasks.rollouts.bias import check_bias


def checks(conf, *overrides):
    with importing_from([Path.cwd()]):
        found = check_bias(assemble(load_config(conf, overrides)[0], Path("unused")))
    json.dumps([each.facts for each in found], allow_nan=False)
    return {each.name.removeprefix("bias "): each for each in found}


def statuses(conf, *overrides):
    return [each.status for each in checks(conf, *overrides).values()]


@pytest.mark.parametrize("baseline", BASELINES)
def test_poisson_passes_exactly(project, baseline):
    check = checks("poisson", f"data.baseline={baseline}", "dtype=float64")["log_rate"]
    below_ten = sum(math.exp(-5) * 5**k / math.factorial(k) for k in range(10))
    assert (check.status, check.facts["method"]) == ("passed", "enumeration")
    assert check.facts["estimate"] == pytest.approx(5 * (1 - 2 * below_ten), rel=1e-9)


@pytest.mark.long
def test_variational_passes(project):
    found = checks("variational")
    assert [each.status for each in found.values()] == ["passed", "passed"]
    assert [each.facts["gradient"] for each in found.values()] == pytest.approx([-6, 3])


@pytest.mark.long
@pytest.mark.parametrize("settings", [["corridor"], ["variational", "model.estimator=score"]])
def test_the_noisier_shipped_estimators_pass(project, settings):
    assert set(statuses(*settings)) == {"passed"}


@pytest.mark.parametrize(
    ("target", "arguments"), [("short_corridor", {}), ("Series", {"leaky": False}), ("Bandit", {})]
)
def test_programs_that_branch_pass_exactly(own, target, arguments):
    found = checks(own(target, **arguments)).values()
    assert {(each.status, each.facts["method"]) for each in found} == {("passed", "enumeration")}


@pytest.mark.parametrize("listable", [True, False])
@pytest.mark.parametrize(("factor", "status"), [(1.0, "passed"), (1.1, "failed"), (0.9, "failed")])
def test_a_scaled_score(own, factor, status, listable):
    check = checks(own("scaled_poisson", factor=factor, listable=listable))["log_rate"]
    assert (check.status, check.facts["method"]) == (status, "enumeration" if listable else "sampling")


@pytest.mark.long
@pytest.mark.parametrize(("factor", "status"), [(1.0, "passed"), (1.1, "failed")])
def test_a_program_without_a_known_gradient(own, factor, status):
    check = checks(own("Unlistable", factor=factor))["log_rate"]
    assert (check.status, check.facts["method"]) == (status, "paired sampling")


@pytest.mark.parametrize("listable", [True, False])
def test_a_baseline_that_includes_the_rollouts_own_loss_fails(own, monkeypatch, listable):
    monkeypatch.setitem(BASELINES, "leave_one_out", lambda losses: losses - losses.mean())
    assert statuses(own("scaled_poisson", listable=listable)) == ["failed"]


def test_samplers_in_series_that_pass_their_gradient_on_fail(own):
    check = checks(own("Series", leaky=True), "data.baseline=none", "data.gradcheck_batches=2048")["rate"]
    assert check.status == "failed" and check.facts["gradient"] == pytest.approx(-0.767, abs=1e-3)
    assert abs(check.facts["estimate"] + 1.587) < check.facts["half_width"]


def test_a_missing_entropy_term_fails_where_it_is_missing(own):
    assert statuses(own("faulty_fit", entropy=False), "data.gradcheck_batches=2048") == ["passed", "failed"]


def test_a_pathwise_gradient_ten_percent_too_large_fails(own):
    assert statuses(own("faulty_fit", factor=1.1), "data.gradcheck_batches=2048")[0] == "failed"


def test_noise_cannot_pass_by_default(own):
    check = checks(own("NoisyLoss", rate=5.0, target=10))["log_rate"]
    assert check.status == "inconclusive" and check.facts["batches_needed"] > 10**6
    assert f"data.gradcheck_batches={check.facts['batches_needed']}" in check.detail


@pytest.mark.long
def test_a_branch_on_a_pathwise_sample_fails(own):
    assert statuses(own("Threshold"), "data.gradcheck_batches=2048") == ["failed"]
