"""`mlrun rm` keeps what other runs read."""

from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import mlrun
from mlrun.cli.app import app

QUICK = ["data=arrays", "trainer.epochs=1", "model.hidden=[2]"]


def rm(*names):
    return CliRunner().invoke(app, ["rm", *names, "--yes"], catch_exceptions=False)


@pytest.mark.parametrize("use", [["data.path=runs/host/only.npz"], ["data.path=d.npz", "trainer.init_from=host"]])
def test_a_folder_with_an_input_of_another_run_goes_only_with_that_run(project, use):
    x = np.arange(20.0).reshape(20, 1)
    np.savez("d.npz", x_train=x, y_train=x)
    for name in ("host", "other"):
        mlrun.train(None, [*QUICK, "data.path=d.npz", f"run_id={name}"])
    Path("runs/host/only.npz").write_bytes(Path("d.npz").read_bytes())
    mlrun.train(None, [*QUICK, *use, "run_id=user"])
    refused = rm("host")
    assert (refused.exit_code, "an input of user" in " ".join(refused.output.split())) == (2, True)
    assert Path("runs/host/only.npz").exists()
    assert rm("other").exit_code == rm("host", "user").exit_code == 0
    assert not list(Path("runs").iterdir())
