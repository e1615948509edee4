import json

import numpy as np
import pytest
from typer.testing import CliRunner

import mlrun
from mlrun.cli.app import app


@pytest.fixture
def cli(project):
    """Runs the command in this process, and checks its exit status."""

    def invoke(*arguments, status=0, **options):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in arguments else result

    return invoke


@pytest.fixture
def plants(project):
    """Writes plants.csv, and returns a function that trains on it."""

    def train(*overrides, target="species", labels=("fern", "ivy", "moss")):
        generator, lines = np.random.default_rng(0), ["id,height,mass,soil,species"]
        for row in range(90):
            kind = row % len(labels)
            height, mass = generator.normal(10 + 4 * kind), generator.normal(1500 + 300 * kind, 100)
            lines.append(f"{row:03d},{height:.2f},{mass:.1f},{('clay', 'sand')[row % 2]},{labels[kind]}")
        (project / "plants.csv").write_text("\n".join(lines) + "\n")
        data = ["data=table", "data.path=plants.csv", "data.ignore=id", f"data.target={target}"]
        return mlrun.train(None, [*data, "model.hidden=[8]", "optimizer.lr=0.05", "trainer.epochs=6", *overrides])

    return train


@pytest.fixture
def terminal(monkeypatch):
    """Results are printed as on a terminal of 80 columns, without colour."""
    from mlrun.cli.terminal import results

    monkeypatch.setattr(results, "_force_terminal", True)
    monkeypatch.setattr(results, "_color_system", None)
    monkeypatch.setattr(results, "_width", 80)
    monkeypatch.setattr(results, "_height", 24)
