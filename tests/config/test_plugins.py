"""Options that other packages add through entry points."""

import importlib.metadata
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import mlrun
from mlrun.config import options
from mlrun.config.schema import load_config
from mlrun.project.doctor import plugin_findings
from support import command, history, saved


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder into which pip has installed the package in plugin/."""
    target = tmp_path_factory.mktemp("site")
    offline = ["--no-index", "--no-build-isolation", "--no-deps", "--no-cache-dir", "--disable-pip-version-check"]
    source = Path(__file__).with_name("plugin")
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, "--target", target, source], check=True)
    return target


@pytest.fixture(autouse=True)
def forget_plugins():
    for cached in (options.entry_points, options.option_class):
        cached.cache_clear()
    yield
    for cached in (options.entry_points, options.option_class):
        cached.cache_clear()


@pytest.fixture
def installed(project, site, monkeypatch):
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)


def test_the_command_uses_an_outside_launcher_tracker_and_model(installed, project):
    outside = ["launcher=nice", "launcher.level=2", "trackers=[{name:steps,file:s.txt}]", "model=linear"]
    result = command("train", "conf=digits_mlp", *outside, "model.bias=false", "trainer.epochs=2", "--json")
    assert result.returncode == 0, result.stderr
    run = json.loads(result.stdout)
    folder = Path(run["dir"])
    assert (run["status"], run["step"]) == ("completed", 90)
    assert [each.shape for name, each in saved(folder).items() if name.startswith("model/")] == [(10, 64)]
    assert (folder / "s.txt").read_text().splitlines() == [
        f"{each['step']} {each['split']}" for each in history(folder)
    ]
    logged = json.loads(command("show", "latest", "--json").stdout)["log"]
    assert Path(logged).read_text().startswith("nice level 2\n")


def test_an_outside_engine_data_set_optimizer_and_scheduler_train_as_built_in_ones_do(installed, project):
    common = ["data=signs", "data.rows=50", "data.val_fraction=0.2", "scheduler=inverse", "optimizer.lr=0.6"]
    common += ["trainer.max_steps=3", "trainer.log_every_steps=1"]
    outside = mlrun.train(None, [*common, "optimizer=descent", "engine=announced"])
    built_in = mlrun.train(None, [*common, "optimizer=sgd"])
    assert (outside.engine, (project / "opened").exists()) == ("announced", True)
    assert [each["lr"] for each in history(outside.dir, "train")] == pytest.approx([0.6, 0.3, 0.2])
    for name, weight in saved(built_in.dir).items():
        np.testing.assert_allclose(saved(outside.dir)[name], weight, rtol=1e-6)
    assert mlrun.resume(outside, ["trainer.max_steps=4"]).step == 4


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("model: lineer", "line 1: model has no option 'lineer'. Did you mean 'linear'"),
        ("model: {name: linear, bais: true}", "line 1: model.bais is not a setting of linear. Did you mean 'bias'"),
        ("data:\n  name: signs\n  rows: 3", "line 3: data.rows must be a whole number at least 10"),
        ("model: other", "The options are: .*linear.* If it is a plugin's, install that package"),
        ("trackers: [step]", "Did you mean 'steps'"),
    ],
)
def test_a_plugins_keys_are_checked_like_any_others(installed, project, text, message):
    (project / "my.yaml").write_text(text)
    with pytest.raises(mlrun.InputError, match=message):
        load_config("my.yaml")


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("mine = absent:Model", "'mine' of the package other cannot be loaded.*No module named 'absent'"),
        ("mine = outside:Steps", "outside:Steps must extend mlrun.plugins.ModelSettings"),
        ("mine = outside:Linear", "with name = 'mine'"),
        ("linear = outside:Linear", "has the name of one in (outside|other). Uninstall all but one"),
        ("mlp = outside:Linear", "is never used, since mlrun has one of that name"),
    ],
)
def test_a_broken_or_clashing_entry_is_explained_and_harms_no_other(installed, project, monkeypatch, entry, message):
    info, name = project / "other-1.dist-info", entry.split()[0]
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: other\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[mlrun.models]\n{entry}\n")
    monkeypatch.syspath_prepend(project)
    if name != "mlp":
        with pytest.raises(mlrun.InputError, match=message):
            load_config(None, [f"model={name}"])
    broken = [each.detail for each in plugin_findings() if each.status == "broken"]
    assert broken
    assert all(re.search(message, detail) for detail in broken)
    assert load_config(None, ["model=mlp", "data=signs"])[0].model.hidden == (128,)


def test_a_run_of_built_in_options_reads_no_entry_points(project, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda **selection: pytest.fail(f"read {selection}"))
    assert mlrun.train("digits_mlp", ["optimizer=sgd", "trainer.max_steps=1"]).status == "completed"
