"""Fine-tuned models, as transformers and peft load them."""

from pathlib import Path

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

import mlrun

EXAMPLE = Path(__file__).parents[2] / "examples/lora/config.yaml"
DISTILGPT2 = "distilbert/distilgpt2"
TOKENS = torch.arange(5, 17).reshape(2, 6)
WRAPPED = """
import torch
from transformers import AutoModelForCausalLM

class Wrapped(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.scale = AutoModelForCausalLM.from_pretrained("base"), torch.nn.Parameter(torch.ones(()))

    def forward(self, input_ids, labels):
        return {"loss": self.inner(input_ids, labels=labels).loss * self.scale}
"""
NORMED = """
import peft, torch
from torch import nn

def data():
    return {"train": (torch.randn(16, 4), torch.arange(16) % 2)}

def model(trains_head=False):
    backbone = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    tuned = peft.get_peft_model(backbone, peft.LoraConfig(r=1, target_modules=["0"]))
    backbone[2].requires_grad_(trains_head)
    return tuned
"""


@pytest.fixture
def fine_tune(project):
    """The example, on a tiny model with GPT-2's tokens."""
    torch.manual_seed(0)
    GPT2LMHeadModel(GPT2Config(n_embd=8, n_layer=1, n_head=2)).save_pretrained("base")
    AutoTokenizer.from_pretrained(DISTILGPT2).save_pretrained("base")
    short = ["vars.checkpoint=base", "data.context=8", "trainer.max_steps=4", "trainer.max_val_batches=1"]
    return lambda *settings: mlrun.train(EXAMPLE, [*short, "optimizer.lr=0.1", *settings])


def logits(model):
    with torch.no_grad():
        return model.eval()(TOKENS).logits


def assert_adapter_loads(cli, run, base):
    assert "leaves out" not in cli("export", run.id, "--out", "adapter", "--format", "pretrained").stderr
    backbone = AutoModelForCausalLM.from_pretrained(base)
    before, size = logits(backbone), sum(each.nbytes for each in backbone.parameters())
    tuned = PeftModel.from_pretrained(backbone, "adapter")
    assert torch.equal(logits(tuned), logits(mlrun.load(run).module))
    assert not torch.allclose(logits(tuned), before, atol=1e-3)
    assert size < sum(path.stat().st_size for path in run.dir.rglob("*") if path.is_file()) < 1.1 * size
    trained = load_file(run.dir / "checkpoints/best.safetensors")
    for name, tensor in load_file("adapter/adapter_model.safetensors").items():
        assert torch.equal(tensor, trained[f"model/{name.replace('.weight', '.default.weight')}"])


def test_peft_loads_the_adapter_and_the_run_holds_the_backbone_once(cli, fine_tune):
    assert_adapter_loads(cli, fine_tune(), "base")


def test_a_language_model_predicts_the_likeliest_token_at_each_position(cli, fine_tune):
    run = fine_tune()
    np.save("tokens.npy", TOKENS.numpy())
    header, *rows = cli("predict", run.id, "tokens.npy").stdout.replace('"', "").splitlines()
    assert header.split(",") == [f"prediction_{position}" for position in range(6)]
    likeliest = logits(mlrun.load(run).module).argmax(-1).tolist()
    assert [list(map(int, row.split(","))) for row in rows] == likeliest
    np.savez("other.npz", a=TOKENS, b=TOKENS)
    assert "has no array 'input_ids'" in cli("predict", run.id, "other.npz", status=2).stderr
    assert ".module.generate" in cli("predict", run.id, "--prompt", "North", status=2).stderr


@pytest.mark.long
def test_the_example_as_it_is(cli):
    run = mlrun.train(EXAMPLE)
    assert run.metrics["val/loss"] < 3.2
    assert_adapter_loads(cli, run, DISTILGPT2)


def test_gradcheck_reaches_the_matrix_that_the_adapters_zeros_hide(cli, fine_tune):
    checks = cli("gradcheck", f"conf={EXAMPLE}", "vars.checkpoint=base", "data.context=4", "--json")["checks"]
    assert [check["status"] for check in checks if "lora_" in check["name"]] == ["passed", "passed"]


@pytest.mark.long
def test_verify_passes_on_it(cli, fine_tune):
    cli("verify", f"conf={EXAMPLE}", "vars.checkpoint=base", "data.context=8")


def test_a_whole_model_inside_the_users_module_and_what_an_export_may_replace(cli, fine_tune):
    Path("wrapped.py").write_text(WRAPPED)
    run = fine_tune("model={_target_: wrapped.Wrapped}")
    export = ["export", run.id, "--format", "pretrained", "--out"]
    assert "leaves out scale" in cli(*export, "new/tuned").stderr
    Path("new/tuned/notes.txt").write_text("mine")
    cli(*export, "new/tuned")
    assert Path("new/tuned/notes.txt").read_text() == "mine"
    assert torch.equal(logits(AutoModelForCausalLM.from_pretrained("new/tuned")), logits(mlrun.load(run).module.inner))
    for out, message in {"base": "would be lost", "wrapped.py": "is a file", run.dir / "code": "keeps"}.items():
        assert message in cli(*export, out, status=2).stderr
    assert not list(Path().rglob("*.partial"))


def test_an_adapter_names_what_has_changed_in_its_backbone_without_being_trained(cli, project):
    Path("normed.py").write_text(NORMED)
    common = ["data._target_=normed.data", "model._target_=normed.model", "trainer.epochs=1"]

    def notice(*settings):
        run = mlrun.train(None, [*common, *settings])
        return " ".join(cli("export", run.id, "--format", "pretrained", "--out", "adapter").stderr.split())

    said = notice("model.trains_head=true", "optimizer.groups=[{match: '*.2.bias', frozen: true}]", "run_id=first")
    assert "1.running_mean" in said and "2.weight" in said and "2.bias" not in said
    assert "2.weight" in notice("trainer.init_from=first")


def test_a_model_of_another_kind_is_refused(cli, plants):
    assert "not a torch module" in cli("export", plants().id, "--out", "m", "--format", "pretrained", status=2).stderr
    assert not Path("m").exists()
