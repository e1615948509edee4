"""Torch's switches, and what is written for CUDA. No GPU runs these: each uses a mock of one."""

import json

import pytest
import torch
import yaml
from typer.testing import CliRunner

import mlrun
from mlrun.cli.app import app
from mlrun.config.user_code import seeded
from mlrun.engines.torch import devices
from mlrun.engines.torch.engine import TorchEngine
from mlrun.engines.torch.packing import pack, unpack
from mlrun.engines.torch.ranks import on_local_device


@pytest.fixture
def mock_cuda(monkeypatch):
    """One GPU, on which nothing can run."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def precisions():
    return torch.backends.cudnn.conv.fp32_precision, torch.backends.cuda.matmul.fp32_precision


@pytest.mark.parametrize("tf32", [False, True])
def test_kernels_repeat_and_tf32_is_as_asked_on_a_mock_gpu(mock_cuda, tf32):
    before = precisions()
    with devices.use_device(TorchEngine(accelerator="cuda", tf32=tf32)):
        assert [each == "tf32" for each in precisions()] == [tf32, tf32]
        assert torch.are_deterministic_algorithms_enabled()  # which gives `index_select` a repeatable backward
    assert precisions() == before and torch.backends.cudnn.allow_tf32
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_code_that_sets_fp32_precision_runs(user, monkeypatch, precision):
    monkeypatch.setattr(torch.backends, "fp32_precision", precision)
    for tf32 in ("false", "true"):
        mlrun.train("torch.yaml", ["trainer.max_steps=1", f"engine.tf32={tf32}"])
    assert torch.backends.fp32_precision == torch.backends.cuda.matmul.fp32_precision == precision


def test_a_task_that_slurm_has_bound_to_one_mock_gpu_takes_it(mock_cuda, monkeypatch):
    engine = TorchEngine(accelerator="cuda", devices=4)
    with pytest.raises(mlrun.InputError, match="this machine has 1"):
        devices.choose_accelerator(engine)
    monkeypatch.setenv("SLURM_GPUS_PER_TASK", "1")
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    with on_local_device(3), devices.use_device(engine) as device:
        assert device == torch.device("cuda", 0)


def test_a_model_is_built_with_the_mock_gpus_seeded(monkeypatch):
    seeds = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", seeds.append)
    for seed in (0, 0, 1):
        seeded(lambda: None, seed, "model")
    assert seeds[0] == seeds[1] != seeds[2]


def test_a_saved_tensor_returns_to_the_device_that_it_came_from():
    class OnMockGpu(torch.Tensor):
        is_cpu = False

    state = pack({"extra": [torch.ones(2).as_subclass(OnMockGpu), torch.ones(2)]})
    assert [each.device.type for each in unpack(state, "extra", torch.device("meta"))] == ["meta", "cpu"]


@pytest.mark.long
def test_every_run_of_a_process_is_compiled(project, monkeypatch):
    """With a backend that only counts, since the real one takes seconds for each Graph."""
    graphs, compile_with = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda call, **options: compile_with(call, backend=backend, **options))
    counts = []
    for width in range(2, 8):
        mlrun.train(None, ["engine=torch", "engine.compile=true", f"model.hidden=[{width}]", "trainer.max_steps=1"])
        counts.append(len(graphs))
        graphs.clear()
    assert counts[0] and len(set(counts)) == 1


@pytest.mark.parametrize("tier", ["portable", "torch"])
def test_a_run_that_says_that_it_trained_on_gpus_is_scored_without_one(user, tier, monkeypatch):
    run = mlrun.train(f"{tier}.yaml", ["trainer.epochs=1"])
    config = yaml.safe_load((run.dir / "config.yaml").read_text())
    config["engine"] |= {"accelerator": "cuda", "devices": 4, "shard": True, "group_size": 2, "tf32": True}
    (run.dir / "config.yaml").write_text(yaml.safe_dump(config))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    result = CliRunner().invoke(app, ["eval", str(run.dir), "--json"], catch_exceptions=False)
    assert json.loads(result.stdout)["metrics"]["test/loss"] == pytest.approx(run.metrics["test/loss"])
