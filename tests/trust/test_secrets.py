"""A marker is planted in the environment, and then looked for in every byte that mlrun writes."""

import json
import os
import runpy
import subprocess
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlrun
from mlrun.config.schema import load_config
from support import assert_same_run, command

MARKER = "plantedMARKER4711"
CODE = """
import os
from mlrun import nn

def net(login, outputs, fail=False):
    assert "MARKER" in str(login) or login == "other"
    return nn.Sequential(nn.Flatten(), nn.Linear(64, outputs))

def fails(predictions, y, login):
    if len(y) > 1000:
        raise ValueError(f"cannot log in with {login} or {os.environ['SERVICE_TOKEN']}")
    return 0
"""
CONFIG = """
vars: {login: '${oc.env:PLANTED}'}
model: {_target_: own.net, login: 'user:${vars.login}@host', outputs: '${data:num_outputs}'}
trainer: {epochs: 1, batch_size: 720}
"""


@pytest.fixture
def planted(project, monkeypatch):
    monkeypatch.setenv("PLANTED", f"{MARKER}a")  # named by the config
    monkeypatch.setenv("SERVICE_TOKEN", f"{MARKER}b")  # known by its name alone
    (project / "own.py").write_text(CODE)
    (project / "my.yaml").write_text(CONFIG)
    return project


def leaks(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    return [str(path) for path in files if MARKER in str(path) or MARKER.encode() in path.read_bytes()]


def succeed(*arguments):
    done = command(*arguments)
    assert done.returncode == 0, done.stderr
    assert MARKER not in done.stdout + done.stderr
    return done


def load(text, *overrides):
    Path("sub").mkdir(exist_ok=True)
    Path("sub/it.yaml").write_text(text)
    return load_config("sub/it.yaml", overrides)[0]


def saved_again(config):
    Path("saved.yaml").write_text(config.to_yaml())
    return load_config("saved.yaml")[0]


def test_a_run_and_all_that_shows_it(planted, cli):
    remote = f"https://me:{MARKER}c@example.invalid/repo.git"
    for words in (["init", "-q"], ["remote", "add", "origin", remote], ["commit", "-qm", "first", "--allow-empty"]):
        subprocess.run(["git", "-c", "user.name=a", "-c", "user.email=a@example.invalid", *words], check=True)
    succeed("train", "conf=my.yaml", "run_id=a", "trackers=[tensorboard]", f"vars.typed={MARKER}b")
    succeed("resume", "a", "trainer.epochs=2", f"vars.later={MARKER}b", "vars.more=${oc.env:PLANTED}")
    shown = json.dumps([cli("show", "a", "--json"), cli("ls", "--json")])
    assert "user:${oc.env:PLANTED}@host" in shown
    succeed("report", "a", "--out", "runs/report.html")
    assert MARKER not in shown + cli("export", "a", "--out", "runs/weights.safetensors").output
    assert leaks(planted / "runs") == []


def test_an_error_that_quotes_them(planted):
    run = command("train", "conf=my.yaml", "run_id=a", "metrics={_target_:own.fails,login:${oc.env:PLANTED}}")
    assert run.returncode == 1
    for name in ("run.json", "traceback.txt"):
        assert "with ${oc.env:PLANTED} or ${oc.env:SERVICE_TOKEN}" in Path("runs/a", name).read_text()
    assert leaks(planted / "runs") == []


def test_a_sweep(planted):
    succeed("sweep", "conf=my.yaml", f"model.login={MARKER}b,other", f"vars.typed={MARKER}b", "launcher.workers=1")
    assert leaks(planted / "runs") == []


@pytest.mark.long
@pytest.mark.parametrize("tracker", ["aim", "{name:wandb,project:p,mode:offline}"])
def test_a_trackers_files(planted, monkeypatch, tracker):
    for name, value in {"ERROR_REPORTING": "false", "CONFIG_DIR": planted, "DATA_DIR": planted}.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    for words in (["init", "-q"], ["remote", "add", "origin", f"https://{MARKER}c@example.invalid/repo.git"]):
        subprocess.run(["git", *words], check=True)
    done = succeed("train", "conf=my.yaml", f"trackers=[{tracker}]", f"vars.typed={MARKER}b")
    assert "tracker failed" not in done.stderr
    assert leaks(planted / "runs") == []


LIGHTNING = """
import pytorch_lightning as pl, torch

class Lit(pl.LightningModule):
    def __init__(self, login):
        super().__init__()
        assert "MARKER" in login
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        return self.layer(batch).mean()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.ones(4, 2))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
"""


def test_lightnings_hyperparameters(planted):
    Path("lit.py").write_text(LIGHTNING)
    Path("lit.yaml").write_text(
        "model: {_target_: lit.Lit, login: '${oc.env:PLANTED}'}\ntrainer: {epochs: 1}\n"
        "engine: {name: torch, callbacks: [{_target_: pytorch_lightning.callbacks.ModelCheckpoint}]}"
    )
    assert list(mlrun.train("lit.yaml").dir.rglob("*.ckpt"))
    assert leaks(planted / "runs") == []


@pytest.mark.long
def test_a_slurm_jobs_script_pickles_and_log(planted, monkeypatch):
    script = runpy.run_path(str(Path(__file__).parents[1] / "sweep/slurm_cluster.py"))
    if missing := script["missing"]():
        pytest.skip(f"{missing[0]} is missing")
    Path("my.yaml").write_text(CONFIG + "launcher: {name: slurm, setup: ['echo ${oc.env:PLANTED} > seen.txt']}")
    with script["cluster"]() as conf:
        monkeypatch.setenv("SLURM_CONF", str(conf))
        succeed("train", "conf=my.yaml", "run_id=a", f"vars.typed={MARKER}b")
        succeed("resume", "a", "trainer.epochs=2", f"vars.later={MARKER}b")
        succeed("sweep", "conf=my.yaml", "seed=0,1", f"vars.typed={MARKER}b")
    assert Path("seen.txt").read_text() == f"{MARKER}a\n"
    assert leaks(planted / "runs") == []


@pytest.mark.parametrize("line", ["echo @", 'echo "it\'s @"', "echo 'a \" @' b", "echo 'a' \\' @@"])
def test_a_setup_line_leaves_the_variable_to_the_shell(planted, line):
    written = json.dumps(line.replace("@", "${oc.env:PLANTED}"))
    config = saved_again(load(f"launcher: {{name: slurm, setup: {written}}}"))
    assert MARKER not in config.to_yaml()
    ours, plain = (
        subprocess.check_output(["sh", "-c", each])
        for each in (config.launcher.setup[0], line.replace("@", os.environ["PLANTED"]))
    )
    assert ours == plain


@pytest.mark.parametrize(
    "text",
    [
        "vars: {a: ['x\\\\${oc.env:PLANTED}', '$${oc.env:PLANTED,unused}']}",
        "vars: {a: {b: '${oc.env:PLANTED}', c: 1}, d: '${vars.a}', e: '${vars.d.b}!'}",
        "vars: {a: '${oc.decode:${oc.env:PLANTED}}', b: '${oc.decode:${oc.env:SEVERAL}}'}",
        "vars: {name: PLANTED, a: '${oc.env:${vars.name}}', b: '${oc.env:ABSENT,${oc.env:PLANTED}}'}",
        "data: {name: arrays, path: '${oc.env:PLANTED}/d.npz', val_path: '/${oc.env:PLANTED}/../v.npz'}",
        "data: {name: mnist, mirror: 'https://me:${oc.env:PLANTED}@example.invalid'}",
        "metrics: {_target_: a.b, c: '${oc.env:PLANTED}${run:dir}'}",
        "trackers: [tensorboard, {name: wandb, entity: '${oc.env:PLANTED}'}]",
        "engine: {callbacks: [{_target_: a.b, c: '${oc.env:PLANTED}'}], trainer_args: {d: '${oc.env:PLANTED}'}}",
        "sweep: {params: {vars.a: ['${oc.env:PLANTED}', b]}}",
    ],
)
def test_the_saved_config_has_the_reference_and_means_the_same(planted, monkeypatch, text):
    monkeypatch.setenv("SEVERAL", f"[{MARKER}x, 2]")
    config = load(text)
    assert MARKER in repr(config)
    assert MARKER not in config.to_yaml()
    assert saved_again(config) == config
    assert saved_again(config).to_yaml() == config.to_yaml()


@given(st.text(st.sampled_from("${}\\'\" :#a?,"), max_size=8))
def test_a_variable_may_hold_any_text(tmp_path_factory, value):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.getbasetemp())
        patch.setenv("ANY", value)
        assert saved_again(load("vars: {a: '<${oc.env:ANY}>'}")).vars == {"a": f"<{value}>"}


def test_numbers_choices_and_defaults_are_saved_as_they_were_read(project, monkeypatch):
    variables = {"SEED": "7", "RULE": "float64", "WIDTH": "12", "SHUFFLE": "false", "WHO": "me"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    config = load(
        "seed: ${oc.env:SEED}\ndtype: ${oc.env:RULE}\ntrainer: {shuffle: '${oc.env:SHUFFLE}'}\n"
        "tags: ['${oc.env:WHO}']\n"
        "model: {_target_: a.b, width: '${oc.decode:${oc.env:WIDTH}}', act: '${oc.env:ABSENT,relu}'}"
    )
    for name in variables:
        monkeypatch.delenv(name)
    assert "oc.env" not in config.to_yaml()
    assert saved_again(config) == config


@pytest.mark.parametrize("key", ["run_id", "runs_dir", "tags.0", "launcher.sbatch.comment"])
def test_a_credential_is_refused_where_it_would_be_written_down(planted, key):
    for value in ("${oc.env:SERVICE_TOKEN}", f"{MARKER}b"):
        with pytest.raises(mlrun.InputError, match=f"{key} .* cannot hold the secret in SERVICE_TOKEN"):
            load("tags: [a]\nlauncher: slurm", f"{key}={value}")


def test_a_resume_reads_the_environment_again(planted, monkeypatch):
    settings = ["conf=my.yaml", "scheduler=constant", "vars.token=${oc.env:SERVICE_TOKEN}"]
    mlrun.train("my.yaml", [*settings[1:], "run_id=whole", "trainer.epochs=2"])
    mlrun.train("my.yaml", [*settings[1:], "run_id=a"])
    monkeypatch.delenv("PLANTED")
    gone = command("resume", "a", "trainer.epochs=2")
    assert gone.returncode == 2
    assert "model.login needs the environment variable PLANTED, which is not set. Export it." in gone.stderr
    monkeypatch.setenv("PLANTED", f"{MARKER}new")
    monkeypatch.setenv("SERVICE_TOKEN", f"{MARKER}rotated")
    said = succeed("resume", "a", "trainer.epochs=2").stderr
    assert said.count("has changed since") == said.count("PLANTED has changed since") == 1
    assert_same_run("runs/whole", "runs/a")
