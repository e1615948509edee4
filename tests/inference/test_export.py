import json

import numpy as np
import onnx
import onnxruntime
import pytest
from safetensors.numpy import load_file

import mlrun
from mlrun.autograd.primitives import PRIMITIVES
from mlrun.tasks.portable.onnx_graph import LOWERINGS, TRAINING_ONLY
from support import saved


def assert_agrees(run, x, prepared):
    onnx.checker.check_model("m.onnx", full_check=True)
    session, model = onnxruntime.InferenceSession("m.onnx"), mlrun.load(run)
    assert session.get_inputs()[0].shape[0] == "batch"
    for rows in (1, 2, 33):
        expected = model.outputs(x[:rows])
        found = session.run(None, {"x": prepared[:rows]})[0]
        assert found.shape == expected.shape
        assert np.abs(found - expected).max() <= 1e-5 * np.abs(expected).max()


@pytest.mark.parametrize(
    "overrides",
    [
        ["model=mlp", "model.batch_norm=true", "model.dropout=0.3", "trainer.ema_decay=0.9"],
        ["model=cnn"],
        ["model=cnn", "dtype=float64"],
        ["model=resnet"],
    ],
)
def test_shipped_image_models(cli, project, overrides):
    run = mlrun.train("digits_mlp", [*overrides, "trainer.max_steps=10"])
    cli("export", "latest", "--out", "m.onnx")
    scale = json.loads((project / "m.onnx.json").read_text())["preprocessing"]
    x = np.random.default_rng(0).integers(17, size=(33, 1, 8, 8))
    assert_agrees(run, x, ((x - scale["mean"]) / scale["std"]).astype("float32"))


def test_the_shipped_text_model(cli):
    run = mlrun.train("text_gpt", ["trainer.max_steps=5", "trainer.max_val_batches=1", "scheduler.warmup_steps=1"])
    cli("export", "latest", "--out", "m.onnx")
    x = np.random.default_rng(0).integers(60, size=(33, 64))
    assert_agrees(run, x, x)


def own(project, body):
    source = f"""
import numpy as np
from mlrun import nn
from mlrun.autograd import Tensor

class Net(nn.Module):
    def __init__(self):
        self.head = nn.Linear(64, 10)
    def forward(self, x):
        n = x.shape[0]
        x = x.reshape(n, 64)
        return self.head({body})
"""
    (project / "net.py").write_text(source)
    (project / "c.yaml").write_text("data: digits\nmodel: {_target_: net.Net}\ntrainer: {max_steps: 2}\n")
    return mlrun.train("c.yaml")


@pytest.mark.parametrize(
    "body",
    [
        "x.reshape(n * 8, 8).softmax(-1).reshape(n, 64) + Tensor(np.ones((n, 64), 'float32'))",
        "x + x[np.arange(n), 3].reshape(n, 1) + x[:, ::2].sum(1).reshape(n, 1)",
        "(x.sin() + x.cos().abs().sqrt() + (x + 1).log() - x.tanh() ** 2 * (-x).exp()).sigmoid() * (x > 0.5)",
    ],
)
def test_what_follows_the_batch_size_is_generalised(cli, project, body):
    run = own(project, body)
    cli("export", "latest", "--out", "m.onnx")
    x = np.random.default_rng(0).integers(17, size=(33, 1, 8, 8))
    assert_agrees(run, x, (x / 16).astype("float32"))


@pytest.mark.parametrize(
    ("body", "message"),
    [("x / n", "net.py, line"), ("x if n > 1 else -x", "differ from mlrun's"), ("x + nn.rand((n, 64))", "random")],
)
def test_a_model_that_cannot_be_generalised_is_refused(cli, project, body, message):
    own(project, body)
    assert message in cli("export", "latest", "--out", "m.onnx", status=2).stderr
    assert not list(project.glob("m.onnx*"))


def test_every_primitive_has_a_lowering():
    assert {*LOWERINGS, *TRAINING_ONLY} == set(PRIMITIVES)


def test_safetensors_holds_the_scored_weights_by_their_paths(plants, cli, project):
    stored = saved(plants("trainer.ema_decay=0.5").dir, "best")
    cli("export", "latest", "--out", "w.safetensors")
    weights = load_file("w.safetensors")
    assert sorted(weights) == ["head.0.bias", "head.0.weight", "head.2.bias", "head.2.weight"]
    assert all(np.array_equal(array, stored[f"optimizer/ema/{name}"]) for name, array in weights.items())
    assert json.loads((project / "w.safetensors.json").read_text())["classes"] == ["fern", "ivy", "moss"]
