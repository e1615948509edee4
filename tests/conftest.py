import json
import os
import signal

# Two test processes that each start a thread per core slow each other many times over.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import numpy as np
import pytest
from hypothesis import settings

import mlrun

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("support")
# A shell starts a background job with SIGINT ignored, and the tests press Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty working directory, with a cache of its own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    return tmp_path


@pytest.fixture
def cli(project):
    """Runs the command in this process, and checks its exit status."""
    from typer.testing import CliRunner

    from mlrun.cli.app import app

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
        data = ["data=table", "model=mlp", "data.path=plants.csv", "data.ignore=id", f"data.target={target}"]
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


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """CI installs every system program, so a skip there means that a check has been lost."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
        report.longrepr = f"Skipped in CI: {report.longrepr}"
    return report
