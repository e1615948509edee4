"""gradcheck and verify raise no alarm on sound torch models, say what they had to allow for, and still find faults."""

import shutil
from pathlib import Path

import pytest
import torch

import mlrun
from mlrun.verify import gradcheck, verify
from mlrun.verify.promises import GRADIENTS, MICROBATCHES, RESUME, SAME_SEED

pytestmark = pytest.mark.usefixtures("user")
long = pytest.mark.long

TRAINER = "trainer: {epochs: 2, batch_size: 8}\n"
CASTS, STATE = "The model casts to float32", "The model keeps state in"
CONFIGS = {
    "transformer": "data: {_target_: stock.tokens}\nmodel: {_target_: stock.transformer}\nloss: model\n",
    "carrying": "data: {_target_: stock.series}\nmodel: {_target_: stock.Carrying}\n",
    "small": "data: {_target_: stock.series}\nmodel: {_target_: stock.Small}\n",
}


@pytest.fixture
def user(project):
    shutil.copy(Path(__file__).with_name("user_code") / "stock.py", project)
    for name, text in CONFIGS.items():
        (project / f"{name}.yaml").write_text(text + TRAINER)


def arguments(name, kind):
    return f"{name}.yaml", [f"model.kind={kind}"] if kind else []


@pytest.mark.parametrize(
    ("name", "kind", "said"),
    [
        ("transformer", "gpt2", CASTS),
        pytest.param("transformer", "llama", "modeling_llama.py, line", marks=long),
        pytest.param("transformer", "bert", "", marks=long),
        pytest.param("transformer", "t5", CASTS, marks=long),
        ("carrying", None, f"{STATE} model.state."),
        ("small", "complex", f"{CASTS} or less at"),
        ("small", "bfloat16", "such as frozen.weight, were checked in float64"),
        ("small", "padding", ""),
        ("small", "momentum", f"{STATE} model.slow.weight."),
        ("small", "recomputed", CASTS),
    ],
)
def test_gradcheck_passes_a_sound_model(name, kind, said):
    report = gradcheck(*arguments(name, kind))
    assert report, report
    assert said in " ".join(report.notes)
    # Attention's key bias truly has no gradient.
    assert [each.name for each in report.checks if each.status != "passed" and "key.bias" not in each.name] == []


@pytest.mark.parametrize(
    ("conf", "overrides", "op"),
    [
        ("carrying.yaml", ["model.fault=true"], "Hooked"),
        pytest.param("transformer.yaml", ["model.kind=gpt2", "model.fault=function"], "Steep", marks=long),
        pytest.param("transformer.yaml", ["model.kind=gpt2", "model.fault=hook"], "Hooked", marks=long),
    ],
)
def test_a_fault_of_one_percent_in_such_a_model_is_named(conf, overrides, op):
    last = gradcheck(conf, overrides).checks[-1]
    assert (last.name, last.status) == (op, "failed") and "1.01 times" in last.detail


@pytest.mark.parametrize(
    ("name", "kind", "unpassed"),
    [
        ("carrying", None, {MICROBATCHES: f"{STATE} model.state"}),
        pytest.param("transformer", "gpt2", {MICROBATCHES: "noise"}, marks=long),
        pytest.param("transformer", "llama", {}, marks=long),
        pytest.param("transformer", "mixtral", {GRADIENTS: "needs float64", MICROBATCHES: "needs float64"}, marks=long),
        pytest.param("transformer", "bert", {MICROBATCHES: "noise"}, marks=long),
        pytest.param("transformer", "t5", {MICROBATCHES: "noise"}, marks=long),
        pytest.param("small", "complex", {}, marks=long),
        pytest.param("small", "bfloat16", {}, marks=long),
        pytest.param("small", "timed", {SAME_SEED: "clock", RESUME: "clock", MICROBATCHES: STATE}, marks=long),
    ],
)
def test_verify_passes_a_sound_model(name, kind, unpassed):
    report = verify(*arguments(name, kind))
    assert report, report
    rest = {each.name: each.detail for each in report.checks if each.status != "passed" and "engines" not in each.name}
    assert rest.keys() == unpassed.keys() and all(said in rest[check] for check, said in unpassed.items()), report


def test_a_model_without_float64_is_skipped_but_a_broken_one_is_refused():
    (check,) = gradcheck(*arguments("transformer", "mixtral")).checks
    assert check.status == "skipped" and "needs float64" in check.detail
    with pytest.raises(mlrun.InputError, match="cannot run on a batch"):
        gradcheck("transformer.yaml", ["model.kind=mixtral", "data._target_=stock.series"])


def test_a_metric_without_targets_is_refused_with_the_reason():
    with pytest.raises(mlrun.InputError, match="no y that lines up with the output"):
        mlrun.train("transformer.yaml", ["model.kind=bert", "metrics=[accuracy]"])


@pytest.mark.parametrize("overrides", [[], ["engine=torch"], ["engine.accelerator=mps"], ["engine.accelerator=gpu"]])
def test_gradcheck_keeps_off_mps_which_has_no_float64(monkeypatch, overrides):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert gradcheck("small.yaml", ["model.kind=padding", *overrides])
