"""`mlrun.train`, `resume` and `fork` do what their commands do, and a command's stdout holds only its result."""

import json
from pathlib import Path

import pytest

import mlrun
from mlrun.runs.run import read_run
from support import command

QUICK = ["trainer.epochs=1", "trainer.batch_size=500", "scheduler=constant"]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sweep.trials=3", "does nothing for one run"),
        ("launcher.workers=2", "does nothing for one run"),
        ("launcher=slurm", "trains in this process"),
    ],
)
def test_an_override_that_cannot_apply_is_refused(project, override, message):
    with pytest.raises(mlrun.InputError, match=message):
        mlrun.train("digits_mlp", [*QUICK, override])
    run = mlrun.train("digits_mlp", QUICK)
    for go_on in (mlrun.resume, mlrun.fork):
        with pytest.raises(mlrun.InputError, match=message):
            go_on(run, ["trainer.epochs=2", override])
    assert [read_run(folder).step for folder in Path("runs").glob("r*")] == [run.step]


def test_a_resumed_trial_can_win_its_sweep_and_a_resumed_sweep_prints_only_json(project):
    (project / "loud.py").write_text(
        "from mlrun import nn\nprint('hello')\ndef net(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))"
    )
    settings = [*QUICK, "model._target_=loud.net", "optimizer.lr=1e-6,1e-3", "launcher.workers=1", "run_id=s"]
    assert json.loads(command("sweep", "conf=digits_mlp", *settings, "--json").stdout)["best"]["id"] == "t0001"
    mlrun.resume("s/t0000", ["optimizer.lr=0.01", "trainer.epochs=4"])
    assert read_run(Path("runs/s")).record.winner == "t0000"
    assert json.loads(command("resume", "s", "optimizer.lr=1e-5", "--json").stdout)["counts"] == {"completed": 3}
