import re
from pathlib import Path

import pytest

import mlrun
from support import saved

pytestmark = pytest.mark.usefixtures("project")

EXAMPLES = Path(__file__).parents[3] / "examples"


def train(name, *overrides):
    return mlrun.train(EXAMPLES / name / "config.yaml", overrides)


@pytest.mark.parametrize("engine", ["numpy", "torch"])
def test_the_portable_model_reads_digits(engine):
    assert train("portable", f"engine={engine}").best["metrics"]["val/accuracy"] > 0.95


def test_the_autoencoder_removes_most_of_the_noise():
    metrics = train("torch_autoencoder").metrics
    assert metrics["test/reconstruction"] < 0.5**2 / 4
    assert metrics["test/loss"] == pytest.approx(metrics["test/reconstruction"] + 0.01 * metrics["test/sparsity"])


def test_the_lightning_project_separates_the_spirals():
    assert "import mlrun" not in (EXAMPLES / "lightning_project/spirals.py").read_text()
    assert train("lightning_project").metrics["test/acc"] > 0.97


@pytest.mark.long
def test_fine_tuning_generalises_to_new_wordings():
    run = train("finetune")
    assert run.metrics["val/accuracy"] > 0.9
    assert not any(name.startswith("optimizer/") and "embeddings" in name for name in saved(run.dir))


def test_a_lightning_run_neither_records_nor_takes_an_optimizer_of_mlruns():
    run = train("lightning_project", "trainer.max_steps=2")
    assert not re.search(r"^(optimizer|scheduler):", (run.dir / "config.yaml").read_text(), re.MULTILINE)
    with pytest.raises(mlrun.InputError, match="optimizer is set, but a LightningModule"):
        train("lightning_project", "optimizer.lr=1e-3")
