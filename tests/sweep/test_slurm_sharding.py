"""A sharded run on a real Slurm."""

import re

import pytest
import torch
from typer.testing import CliRunner

import mlrun
from mlrun.cli.app import app
from support import assert_same_run, logged_step
from sweep.test_slurm import ON_SLURM, cluster, fields, job_of, log_of, slurm, until  # noqa: F401

SHARDED = ["engine=torch", "engine.accelerator=cpu", "engine.threads=1", "engine.devices=2", "engine.shard=true"]


@pytest.mark.long
def test_a_sharded_run_is_requeued_and_ends_in_the_bytes_of_an_unbroken_one(lab, background):
    settings = [*SHARDED, "dtype=float64", "optimizer=adamw", "trainer.epochs=20"]
    (lab / "hold").touch()
    waiter = background("train", *ON_SLURM, *settings, "run_id=a")
    until(lambda: logged_step("runs/a") > 0)
    slurm("scontrol", "requeue", job_of("runs/a"))
    until(lambda: "Saved at step" in log_of("runs/a"))
    (lab / "hold").unlink()
    assert waiter.wait(600) == 0
    assert "sharded over 2" in log_of("runs/a") and "from step" in log_of("runs/a")
    assert fields(job_of("runs/a"))["Restarts"] == "1"
    assert_same_run("runs/a", mlrun.train("lab.yaml", settings).dir)


@pytest.mark.parametrize("asking", ["gpus_per_node=1", "sbatch.gres=gpu:1", "sbatch.gpus-per-task=1"])
def test_gpus_that_torch_cannot_use_are_refused_at_submission(lab, monkeypatch, asking):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    result = CliRunner().invoke(app, ["train", *ON_SLURM, "engine=torch", f"launcher.{asking}"])
    assert re.search(
        f"launcher.{asking.partition('=')[0]} asks for GPUs.*without CUDA", result.output + str(result.exception)
    )
    assert not (lab / "runs").exists()
