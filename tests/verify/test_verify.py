"""verify on sound configs, and on models that break each promise."""

from pathlib import Path

import pytest

from mlrun.verify import verify
from mlrun.verify.promises import CROSSING, ENGINES, GRADIENTS, MICROBATCHES, RESUME, SAME_SEED

NET = """import numpy as np
from mlrun import nn
class Net(nn.Module):
    def __init__(self):
        self.layer, self.calls = nn.Linear(64, 10{}), 0
    def forward(self, x):
        x = x.flatten(1)
        {}
        return self.layer(x)
"""
CONF_DIR = ["digits_mlp", "digits_cnn", "fashion_mlp", "fashion_cnn", "fashion_resnet", "text_gpt"]


@pytest.fixture
def check(project):
    def check(line, *overrides, arguments=""):
        (project / "net.py").write_text(NET.format(arguments, line))
        return {each.name: each for each in verify("digits_mlp", ["model._target_=net.Net", *overrides]).checks}

    return check


def test_a_sound_config_passes_everything_and_leaves_nothing(project):
    assert [each.status for each in verify("digits_cnn", ["model.dropout=0.2"]).checks] == ["passed"] * 6
    assert list(project.iterdir()) == []


def test_the_simulated_ipu_is_covered_and_batch_statistics_skip_a_check(project):
    report = verify("digits_mlp", ["model.batch_norm=true", "engine=popxl", "engine.device=sim", "engine.replicas=2"])
    assert [each.status for each in report.checks] == ["passed"] * 5 + ["skipped"]
    assert "popxl (simulated)" in report.checks[3].detail


def test_a_torch_module_skips_what_needs_another_engine(project):
    (project / "net.py").write_text(
        "from torch import nn\ndef net(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))"
    )
    statuses = {each.name: each.status for each in verify("digits_mlp", ["model._target_=net.net"]).checks}
    skipped = dict.fromkeys((ENGINES, CROSSING), "skipped")
    assert statuses == dict.fromkeys((GRADIENTS, SAME_SEED, RESUME, MICROBATCHES), "passed") | skipped


@pytest.mark.long
def test_a_lightning_module_resumes_to_the_same_weights(project):
    (config,) = (Path(__file__).parents[2] / "examples/lightning_project").glob("*.yaml")
    assert [each.status for each in verify(config).checks] == ["passed"] * 3 + ["skipped"] * 3


@pytest.mark.long
@pytest.mark.parametrize("conf", [*CONF_DIR, "poisson", "corridor", "variational"])
def test_the_shipped_experiments_pass(project, conf):
    assert verify(conf)


def test_unseeded_initial_weights_are_named(check):
    checks = check("pass", arguments=", rng=np.random.default_rng()")
    assert (checks[SAME_SEED].status, checks[SAME_SEED].facts) == (
        "failed",
        {"step": 0, "tensor": "model/layer.weight"},
    )
    assert checks[RESUME].status == "skipped"


@pytest.mark.parametrize(("trace", "cause"), [("true", "net.py, line 8"), ("false", "after step 1, in model/layer")])
def test_an_unseeded_source_in_the_forward_pass_is_named(check, trace, cause):
    failed = check("x = x + np.random.default_rng().random()", f"engine.trace={trace}")[SAME_SEED]
    assert failed.status == "failed"
    assert cause in failed.detail


def test_state_that_no_checkpoint_holds_fails_the_resume(check):
    checks = check("self.calls += self.training; x = x * (1 + (self.calls > 4))", "engine.trace=false")
    assert checks[SAME_SEED].status == "passed"
    assert (checks[RESUME].status, checks[RESUME].facts["step"]) == ("failed", 5)


def test_rows_that_mix_fail_the_microbatch_check(check):
    checks = check("x = x - x.mean(0)")
    assert [name for name, each in checks.items() if each.status != "passed"] == [MICROBATCHES]
    assert checks[MICROBATCHES].facts["step"] == 1


def test_an_engine_that_computes_something_else_is_caught(check, monkeypatch):
    from mlrun.engines.torch import lowering

    monkeypatch.setitem(lowering.KERNELS, "tanh", lambda x: x.tanh() * 1.0001)
    checks = check("x = x.tanh()")
    assert (checks[ENGINES].status, checks[CROSSING].status) == ("failed", "failed")
