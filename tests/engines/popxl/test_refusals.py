"""What the engine cannot run is refused with the reason, before any folder exists."""

import sys

import numpy as np
import pytest

import mlrun
from mlrun.engines.popxl.limits import narrowed
from support import command

SIM = ["engine=popxl", "engine.device=sim"]
MODEL = """
import numpy as np
from mlrun import nn
from mlrun.autograd import Function, concat

class Twice(Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)

class Net(nn.Module):
    def __init__(self):
        self.layer = nn.Linear(64, 10)

    def forward(self, x):
        out = self.layer(x.flatten(1))
        return {}
"""


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("engine.replicas=4 engine.group_size=3", "engine.group_size is 3, .* do not tile 4 replicas"),
        ("engine.replicas=4 engine.group_size=4 engine.group_stride=2", "do not tile"),
        ("engine.replicas=4 engine.group_stride=3", "engine.group_stride is 3, which does not divide"),
        ("engine.replicas=4 engine.group_stride=8", "engine.group_stride is 8, which does not divide"),
        ("engine.replicas=2 engine.group_stride=2", "one replica in each group"),
        ("engine.shard=true", "engine.shard needs several replicas.*engine.replicas"),
        ("engine.shard=true engine.replicas=2 engine.group_size=1", "Raise engine.group_size"),
        ("engine.replicas=0", "engine.replicas must be a whole number at least 1"),
        ("engine.replicas=64", "has work for only 32.*raise trainer.batch_size"),
        ("engine.replicas=4 trainer.microbatch_size=16", "work for only 2.*trainer.microbatch_size=8"),
        ("engine.device=cpu engine.replicas=2", "engine.device is cpu"),
        ("engine.device=cpu engine.remote=true", "no remote buffers"),
        ("engine.device=ipu_hw engine.replicas=3", "powers of two"),
        ("engine.sdk=somewhere", "engine.sdk is not used by the simulator"),
        ("engine.device=ipu_model engine.sdk=somewhere", "has no `enable` script"),
        ("engine.python=nowhere", "nowhere is not a program"),
        ("engine.python=/bin/false", "cannot start under /bin/false: it exited with status 1"),
        ("dtype=float64", "no 64-bit types"),
    ],
)
def test_impossible_settings(project, settings, message):
    with pytest.raises(mlrun.InputError, match=message):
        mlrun.train("digits_mlp", [*SIM, *settings.split()])
    assert not (project / "runs").exists()


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("Twice.apply(out)", r"the custom op Twice at .*net.py, line 16: a Function is NumPy code"),
        ("out.to(np.float64).exp().to(np.float32)", "it is float64"),
        ("out + (out.argmax(1) + 2**40).unsqueeze(1)", "beyond int32"),
        ("out + out.abs().to(np.uint8).square()", "uint8 arithmetic wraps"),
        ("concat([out, out[:, :0]], 1)", "is empty"),
    ],
)
def test_impossible_models(project, expression, message):
    (project / "net.py").write_text(MODEL.format(expression))
    (project / "own.yaml").write_text("model: {_target_: net.Net}")
    with pytest.raises(mlrun.InputError, match=message):
        mlrun.train("own.yaml", SIM)
    assert not (project / "runs").exists()


def test_a_torch_model(project):
    (project / "own.yaml").write_text(
        "model: {_target_: torch.nn.Sequential, _args_: [{_target_: torch.nn.Flatten}, "
        "{_target_: torch.nn.Linear, in_features: 64, out_features: 10}]}"
    )
    with pytest.raises(mlrun.InputError, match=r"mlrun\.nn\.Module|engine=torch"):
        mlrun.train("own.yaml", SIM)
    assert not (project / "runs").exists()


def test_whole_numbers_are_never_cut_short():
    assert narrowed("x", np.array([-(2**31), 2**31 - 1])).tolist() == [-(2**31), 2**31 - 1]
    for array in (np.array([2**31]), np.array([-(2**31) - 1]), np.array([2**31], np.uint32)):
        with pytest.raises(mlrun.InputError, match="x holds whole numbers beyond int32"):
            narrowed("x", array)


@pytest.mark.parametrize("device", [[], ["engine.device=ipu_model"], ["engine.device=cpu"]])
def test_without_an_sdk_nothing_falls_back_to_the_simulator(project, device):
    refused = command("train", "conf=digits_mlp", "engine=popxl", f"engine.python={sys.executable}", *device)
    assert refused.returncode == 2
    assert all(way in refused.stderr for way in ("engine.sdk", "engine.python", "engine.device=sim"))
    assert "Traceback" not in refused.stderr
    assert not (project / "runs").exists()
