"""gradcheck on a user's own model, in each tier."""

import json

import pytest

import mlrun
from mlrun.verify import gradcheck
from support import command

PORTABLE = """import numpy as np
from mlrun import nn
from mlrun.autograd import Function, no_grad
"""
TORCH = """import torch
from torch import nn, no_grad
from torch.autograd import Function
"""
DEEP = """class Scale(Function):
    @staticmethod
    def forward(ctx, x, w, b):
        ctx.save_for_backward(x, w)
        return x @ w + b
    @staticmethod
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        return {}
scale = Scale.apply
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Linear(64 if n == 0 else 10, 10) for n in range(10)])
        self.own, self.dropout = nn.Linear(10, 10), nn.Dropout(0.1)
    def forward(self, x):
        x = x.flatten(1)
        for n, layer in enumerate(self.layers):
            x = self.dropout(layer(x).tanh() * 2)
            if n == 4:
                x = scale(x, self.own.weight, self.own.bias)
        return x
"""
RIGHT = "g @ w.T, x.T @ g, g.sum(0)"
SMALL = """class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(64, 10), nn.Linear(10, 10)
    def forward(self, x):
        h = self.a(x.flatten(1))
        {}
"""
TIERS = pytest.mark.parametrize("tier", [PORTABLE, TORCH], ids=["portable", "torch"])


@pytest.fixture
def check(project):
    def check(source, *overrides, **options):
        (project / "net.py").write_text(source)
        return gradcheck("digits_mlp", ["model._target_=net.Net", *overrides], **options)

    return check


def statuses(report):
    return {each.name: each.status for each in report.checks}


@TIERS
def test_a_correct_custom_op_passes(check, tier):
    assert set(statuses(check(tier + DEEP.format(RIGHT))).values()) == {"passed"}


@TIERS
@pytest.mark.parametrize(
    ("backward", "argument", "hint"),
    [
        ("1.01 * g @ w.T, x.T @ g, g.sum(0)", 1, "1.01 times"),
        ("-g @ w.T, x.T @ g, g.sum(0)", 1, "sign is wrong"),
        ("g @ w.T, g.T @ x, g.sum(0)", 2, "transposed"),
        ("g @ w.T, x.T @ g, g[0]", 3, "must be summed"),
        ("g @ w.T, x.T @ g, g.mean(0)", 3, "must be summed"),
        ("g @ w.T, None, g.sum(0)", 2, "gives no gradient"),
    ],
)
def test_a_fault_in_the_middle_of_ten_layers_is_named_with_its_line(check, tier, backward, argument, hint):
    report = check(tier + DEEP.format(backward))
    fault = report.checks[-1]
    assert not report
    assert (fault.name, fault.facts["argument"]) == ("Scale", f"argument {argument}")
    assert "net.py, line 9; called at" in fault.detail
    assert "net.py, line 24" in fault.detail
    assert hint in fault.detail
    assert statuses(report)["layers.9.weight"] == "passed"


LIGHTNING = """import pytorch_lightning as pl
class Lit(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.norm = Net(), nn.BatchNorm1d(10)
    def training_step(self, batch, batch_idx):
        loss = nn.functional.cross_entropy(self.norm(self.net(batch[0])), batch[1])
        self.log("train/loss", loss)
        return {"loss": loss}
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
"""


@pytest.mark.parametrize("factor", [1, 1.01])
def test_a_lightning_module_is_checked_through_its_training_step(project, factor):
    (project / "net.py").write_text(TORCH + DEEP.format(f"{factor} * {RIGHT}") + LIGHTNING)
    report = gradcheck(overrides=["model._target_=net.Lit"])
    assert statuses(report)["norm.weight"] == "passed"
    if factor == 1:
        assert set(statuses(report).values()) == {"passed"}
    else:
        assert "net.py, line 24" in report.checks[-1].detail


def test_a_stochastic_program_is_tested_for_bias(project):
    assert set(statuses(gradcheck("poisson")).values()) == {"passed"}


def test_an_untraced_model_is_checked_and_diagnosed(check):
    branching = DEEP.replace("if n == 4:", "if n == 4 and x.abs().sum() > 0:")
    assert check(PORTABLE + branching.format(RIGHT), "engine.trace=false")
    report = check(PORTABLE + branching.format(f"1.01 * {RIGHT}"), "engine.trace=false")
    assert "line 24" in report.checks[-1].detail


def test_a_torch_hook_that_changes_a_gradient_names_its_module(check):
    report = check(TORCH + SMALL.format("h.register_hook(lambda g: g * 1.01)\n        return self.b(h)"))
    assert (report.checks[-1].name, report.checks[-1].status) == ("Net", "failed")


@TIERS
def test_relu_at_zero_is_counted_not_failed(check, tier):
    zeroed = "self.a.weight.data *= 0; self.a.bias.data *= 0\n    def forward"
    report = check(tier + SMALL.format("return self.b(h.relu())").replace("def forward", f"    {zeroed}"))
    assert report
    assert next(each for each in report.checks if each.name == "a.bias").facts["kinks"] > 0


@pytest.mark.parametrize("engine", [["engine=numpy"], ["engine=torch"], ["engine=popxl", "engine.device=sim"]], ids=str)
def test_pooling_ties_dropout_and_float32_pass_on_every_engine(project, engine):
    report = gradcheck("digits_cnn", ["model.dropout=0.3", "model.batch_norm=true", *engine])
    assert set(statuses(report).values()) == {"passed"}
    assert "on a kink or a tie" in report.notes[0]
    assert list(project.iterdir()) == []


@TIERS
def test_a_stopped_gradient_is_a_note_not_a_fault(check, tier):
    report = check(tier + SMALL.format("return self.b(h * h.detach())"))
    assert set(statuses(report).values()) == {"passed"}
    assert "net.py, line 10" in report.notes[0]


@TIERS
@pytest.mark.parametrize(
    ("line", "status", "detail"),
    [
        ("return self.b(x.flatten(1)[:, :10])", "warning", "no gradient"),
        ("return self.b(h * 0)", "warning", "zero"),
        ("return self.b((h * 0).sqrt())", "failed", "not finite"),
    ],
)
def test_a_missing_zero_or_infinite_gradient_is_reported(check, tier, line, status, detail):
    found = next(each for each in check(tier + SMALL.format(line)).checks if each.name == "a.weight")
    assert found.status == status
    assert detail in found.detail


@TIERS
def test_a_forward_pass_that_does_not_repeat_is_reported(check, tier):
    report = check(tier + "import random\n" + SMALL.format("return self.b(h * random.SystemRandom().random())"))
    assert statuses(report) == {"the forward pass repeats": "failed"}


def test_rounding_to_float32_inside_is_never_called_a_fault(check):
    assert "failed" not in statuses(check(TORCH + SMALL.format("return self.b(h.float().tanh().double())"))).values()


def test_full_checks_each_element_and_has_a_limit(check):
    assert check(PORTABLE + SMALL.format("return self.b(h.relu())"), full=True)
    with pytest.raises(mlrun.InputError, match="--full takes up to"):
        gradcheck("digits_mlp", ["model.hidden=[4000]"], full=True)


def test_the_command_prints_json_and_exits_1(project):
    (project / "net.py").write_text(PORTABLE + DEEP.format(f"1.01 * {RIGHT}"))
    arguments = ["gradcheck", "conf=digits_mlp", "model._target_=net.Net"]
    result = command(*arguments, "--json")
    assert (result.returncode, json.loads(result.stdout)["passed"]) == (1, False)
    assert "net.py, line 24" in command(*arguments).stdout
