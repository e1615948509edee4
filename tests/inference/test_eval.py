import numpy as np
import pytest

import mlrun


def logged(metrics, split):
    return {name: value for name, value in metrics.items() if name.startswith(split)}


def test_eval_reproduces_the_logged_scores(plants, cli):
    run = plants("data.test_path=plants.csv", "trainer.ema_decay=0.9", "model.batch_norm=true", "model.dropout=0.2")
    assert cli("eval", "latest", "--json")["metrics"] == logged(run.best["metrics"], "val") | logged(
        run.metrics, "test"
    )
    last = cli("eval", "latest", "--checkpoint", "last", "--split", "val", "--json")
    assert (last["step"], last["metrics"]) == (run.step, logged(run.metrics, "val"))


@pytest.mark.parametrize("engine", [["engine=torch"], ["engine=popxl", "engine.device=sim"]])
def test_on_another_engine(plants, cli, engine):
    run = plants()
    found = cli("eval", "latest", *engine, "--json")
    assert (f"engine={found['engine']}", found["simulated"]) == (engine[0], len(engine) > 1)
    assert found["metrics"] == pytest.approx(logged(run.best["metrics"], "val"), rel=1e-5)


@pytest.mark.parametrize("target", ["species", "mass"])
def test_a_file_scores_as_a_test_split_without_the_training_data(plants, cli, project, target):
    run = plants("data.test_path=plants.csv", target=target)
    parts = cli("eval", "latest", "--split", "train", "--split", "val", "--json")["metrics"]
    assert 0.8 * parts["train/loss"] + 0.2 * parts["val/loss"] == pytest.approx(run.metrics["test/loss"], rel=1e-5)
    (project / "plants.csv").rename("new.csv")
    assert cli("eval", "latest", "new.csv", "--json")["metrics"] == pytest.approx(logged(run.metrics, "test"))


def test_balanced_weights_are_those_of_training(plants, cli, project):
    (project / "few.csv").write_text("height,mass,soil,species\n12,1600,clay,ivy\n12,1700,sand,fern\n9,1,sand,ivy\n")
    run = plants("data.test_path=few.csv", "loss.class_weights=balanced", labels=("fern", "fern", "ivy"))
    assert cli("eval", "latest", "few.csv", "--json")["metrics"] == pytest.approx(logged(run.metrics, "test"))


def test_what_cannot_be_scored_is_refused(plants, cli, project):
    run = plants()
    (project / "oak.csv").write_text("height,mass,soil,species\n1,2,clay,oak\n")
    assert "'oak'" in cli("eval", "latest", "oak.csv", status=2).stderr
    assert "no split 'test'" in cli("eval", "latest", "--split", "test", status=2).stderr
    assert "does not act on eval" in cli("eval", "latest", "optimizer.lr=1", status=2).stderr
    with open("plants.csv", "a") as file:
        file.write("x,1,2,clay,ivy\n")
    assert "not what" in cli("eval", "latest", status=2).stderr
    (run.dir / "checkpoints" / "best.safetensors").write_bytes(b"torn")
    assert "--checkpoint last" in cli("eval", "latest", status=2).stderr
    mlrun.train("poisson", ["trainer.max_steps=2"])
    assert "stochastic program" in cli("eval", "latest", status=2).stderr
    cli("export", "latest", "--out", "w.safetensors")


TORCH = """
import pytorch_lightning as pl
import torch
from torch import nn

def layers():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.2), nn.Linear(8, 2))

class OwnLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = layers()
    def forward(self, x, y):
        logits = self.layers(x)
        return logits, nn.functional.cross_entropy(logits, y)

class Lit(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = layers()
    def forward(self, x):
        return self.layers(x)
    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self(batch[0]), batch[1])
    def validation_step(self, batch, index):
        self.log("val_loss", self.training_step(batch, index))
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)
"""


@pytest.mark.parametrize(("model", "more"), [("layers", []), ("OwnLoss", ["loss=model"]), ("Lit", [])])
def test_torch_and_lightning_models_score_predict_and_export(cli, project, model, more):
    import onnxruntime

    x = np.random.default_rng(0).normal(size=(96, 4)).astype("float32")
    y = (x[:, 0] > 0).astype(int)
    np.savez("d.npz", x_train=x[:64], y_train=y[:64], x_val=x[64:], y_val=y[64:])
    np.savez("new.npz", x=x[64:], y=y[64:])
    (project / "nets.py").write_text(TORCH)
    (project / "c.yaml").write_text(f"data: {{name: arrays, path: d.npz}}\nmodel: {{_target_: nets.{model}}}\n")
    run = mlrun.train("c.yaml", ["trainer.epochs=2", "trainer.batch_size=16", *more])
    loss = pytest.approx(run.best["metrics"]["val/loss"], rel=1e-5)
    assert cli("eval", "latest", "--json")["metrics"]["val/loss"] == loss
    for name in ("nets.py", "d.npz"):
        (project / name).unlink()
    assert cli("eval", "latest", "new.npz", "--json")["metrics"]["test/loss"] == loss
    trained = mlrun.load(run)
    assert -np.log(trained.predict_proba(x[64:])[np.arange(32), y[64:]]).mean() == loss
    cli("export", "latest", "--out", "m.onnx")
    (found,), expected = onnxruntime.InferenceSession("m.onnx").run(None, {"x": x}), trained.outputs(x)
    assert np.abs(found - expected).max() <= 1e-5 * np.abs(expected).max()


def test_a_gpu_run_is_scored_on_a_machine_without_one(plants, cli, monkeypatch):
    run = plants("engine=torch", "engine.accelerator=cpu", "trainer.epochs=1")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    cli("eval", "latest", "engine.accelerator=cuda", status=2)
    config = run.dir / "config.yaml"
    config.write_text(config.read_text().replace("accelerator: cpu", "accelerator: cuda"))
    found = cli("eval", "latest", "--json")
    assert found["metrics"]["val/loss"] == run.best["metrics"]["val/loss"]
    assert "on the CPU" in found["notes"][0]


@pytest.mark.parametrize("target", ["mass", "[mass,kind]"])
def test_a_new_files_targets_are_converted_to_the_unit_of_training(project, cli, target):
    lengths = np.random.default_rng(0).uniform(1, 9, 60).round(1)
    for unit, size in {"kg": 1, "g": 1000, "ml": 1}.items():
        rows = (
            f"{length},{(length + row % 5) * size:.1f} {unit},{'ab'[row % 2]}\n" for row, length in enumerate(lengths)
        )
        (project / f"{unit}.csv").write_text("length,mass,kind\n" + "".join(rows))
    mlrun.train(None, ["data=table", "data.path=kg.csv", f"data.target={target}", "model=mlp", "trainer.epochs=1"])
    kilograms, grams = (cli("eval", "latest", name, "--json")["metrics"] for name in ("kg.csv", "g.csv"))
    assert grams == pytest.approx(kilograms)
    assert "'kg'" in cli("eval", "latest", "ml.csv", status=2).stderr
