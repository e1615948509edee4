"""Weights that come in through trainer.init_from and go out through export, with torch as the reference."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import mlrun

SOURCE = """
import torch
from torch import nn

class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 2)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.head(self.second(self.first(x).tanh()))

class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.brain = nn.Linear(4, 4).to(torch.bfloat16).requires_grad_(False)
        self.half_scale = nn.Parameter(torch.rand(4, dtype=torch.float16), requires_grad=False)
        self.phase = nn.Parameter(torch.randn(4, dtype=torch.complex64), requires_grad=False)
        self.register_buffer("turn", torch.polar(torch.ones(4), torch.rand(4)))
        self.register_buffer("serial", torch.randint(2**60, 2**61, (2,)))
        self.register_buffer("codes", torch.randint(-100, 100, (4,), dtype=torch.int8))
        self.register_buffer("mask", torch.rand(4) > 0.3)
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        x = self.brain(x.to(torch.bfloat16)).float() * self.half_scale.float() + self.codes * self.mask / 100
        return self.head((x * self.turn * self.phase).imag)

def lit():
    import pytorch_lightning as pl

    class Lit(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.scale = Tied(), 1.0

        def forward(self, x):
            return self.net(x) * self.scale

        def training_step(self, batch, index):
            self.scale = 3.0
            return nn.functional.cross_entropy(self(batch[0]), batch[1].long())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0)

    return Lit()

def rows():
    x = torch.randn(48, 4).numpy()
    return {"train": (x[:32], x[:32, 0] > 0), "val": (x[32:], x[32:, 0] > 0)}
"""
X = np.random.default_rng(0).normal(size=(5, 4)).astype("float32")


@pytest.fixture
def models(project):
    (project / "nets.py").write_text(SOURCE)
    namespace = {}
    exec(SOURCE, namespace)
    torch.manual_seed(7)
    return namespace


def settings(model, *more):
    still = ["optimizer=sgd", "optimizer.lr=0", "trainer.epochs=1", "engine.accelerator=cpu", "engine.threads=1"]
    return [f"model._target_=nets.{model}", "data._target_=nets.rows", *still, *more]


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype, name
        assert torch.equal(found[name], tensor), name


def copied(module, *without):
    return {name: tensor.clone() for name, tensor in module.state_dict().items() if name not in without}


def test_every_dtype_goes_in_predicts_and_comes_out_unchanged(models, cli):
    module = models["Mixed"]()
    save_file(copied(module), "in.safetensors")
    run = mlrun.train(None, settings("Mixed", "trainer.init_from=in.safetensors"))
    assert np.array_equal(mlrun.load(run).outputs(X), module(torch.from_numpy(X)).detach().numpy())
    cli("export", run.id, "--out", "out.safetensors")
    assert_same(load_file("out.safetensors"), module.state_dict())


@pytest.mark.parametrize("without", ["nothing", "first.weight", "second.weight"])
def test_a_tied_weight_comes_in_under_any_name_and_goes_out_under_all(models, cli, without):
    module = models["Tied"]()
    save_file(copied(module, without), "in.safetensors")
    run = mlrun.train(None, settings("Tied", "trainer.init_from=in.safetensors"))
    cli("export", run.id, "--out", "out.safetensors")
    again = models["Tied"]()
    again.load_state_dict(load_file("out.safetensors"))
    assert_same(again.state_dict(), module.state_dict())


def test_a_lightning_module_keeps_its_ties_and_predicts_with_its_changed_attributes(models, cli):
    module = models["lit"]()
    save_file(copied(module, "net.first.weight"), "in.safetensors")
    given = [each for each in settings("lit", "trainer.init_from=in.safetensors") if not each.startswith("optimizer")]
    run = mlrun.train(None, given)
    assert np.array_equal(mlrun.load(run).outputs(X), 3 * module(torch.from_numpy(X)).detach().numpy())
    cli("export", run.id, "--out", "out.safetensors")
    assert_same(load_file("out.safetensors"), module.state_dict())


def test_a_bfloat16_file_starts_a_float32_model(plants, cli):
    cli("export", plants().id, "--out", "w.safetensors")
    narrow = {name: tensor.bfloat16() for name, tensor in load_file("w.safetensors").items()}
    save_file(narrow, "narrow.safetensors")
    cli("export", plants("trainer.init_from=narrow.safetensors", "optimizer.lr=0").id, "--out", "w.safetensors")
    assert_same(load_file("w.safetensors"), {name: tensor.float() for name, tensor in narrow.items()})


@pytest.mark.parametrize(
    ("model", "change", "message"),
    [
        ("Tied", {"second.weight": torch.ones(4, 4)}, "which this model ties"),
        ("Tied", {"head.bias": torch.tensor([1j, 2])}, "cannot hold the complex64"),
        ("Mixed", {"codes": torch.tensor([1, 2, 3, 300])}, "cannot hold the int64"),
        ("Mixed", {"half_scale": torch.full((4,), 1e6)}, "cannot hold the float32"),
    ],
)
def test_a_file_that_would_lose_values_is_refused(models, cli, model, change, message):
    save_file(copied(models[model]()) | change, "in.safetensors")
    assert message in cli("train", *settings(model, "trainer.init_from=in.safetensors"), status=2).stderr
