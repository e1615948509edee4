"""`mlrun verify` on a user's rule and schedule."""

from pathlib import Path

import pytest

from mlrun.config.schema import load_config
from mlrun.config.user_code import importing_from
from mlrun.tasks.assemble import assemble
from mlrun.verify import verify
from mlrun.verify.promises import OWN_RULE, SAME_SEED
from mlrun.verify.rules import check_own_rule
from optim.runs import SMALL, project  # noqa: F401 - a fixture


def checked(*overrides):
    with importing_from([Path.cwd()]):
        return check_own_rule(OWN_RULE, assemble(load_config("digits_mlp", [*SMALL, *overrides])[0], Path("unused")))


def test_a_rule_is_compared_across_engines_although_only_torch_runs_the_model():
    check = checked("model._target_=own.torch_mlp", "optimizer._target_=own.Whitened")
    assert check.status == "passed"
    assert "torch within 1e-08" in check.detail and "popxl (simulated) within 1e-05" in check.detail


def test_a_groups_rule_that_magnifies_rounding_fails():
    check = checked("optimizer.groups=[{ndim: 2, optimizer: {_target_: own.Cancelling}}]")
    assert check.status == "failed" and "from NumPy's" in check.detail


def test_a_schedule_that_counts_its_calls_fails():
    first, *_ = verify("digits_mlp", ["scheduler._target_=own.FaultySchedule", "scheduler.fault=counter"]).checks
    assert (first.name, first.status) == (SAME_SEED, "failed")


@pytest.mark.long
def test_a_sound_rule_and_schedule_pass_everything():
    report = verify("digits_mlp", ["optimizer._target_=own.Whitened", "scheduler._target_=own.InverseRoot"])
    assert [each.status for each in report.checks] == ["passed"] * 7
