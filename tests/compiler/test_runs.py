"""Whole runs on compiled code: beside the plain executor, resumed, stacked, and chosen by default."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

import mlrun
from mlrun.compiler.rules import RULES
from mlrun.config.schema import load_config
from mlrun.engines.numpy import compiled
from mlrun.errors import InputError
from mlrun.launchers.job import decode_job
from mlrun.launchers.slurm.launcher import Slurm
from mlrun.runs.run import read_run
from mlrun.runs.signals import StopRequest
from mlrun.tasks.assemble import assemble
from mlrun.training.step_loop import StepLoop
from mlrun.verify import gradcheck, verify
from support import assert_same_run, history, saved

COMPILED, PLAIN = "engine.compile=true", "engine.compile=false"
SMALL = ["data=digits", "model.hidden=[16]", "trainer.batch_size=100", "trainer.epochs=2", "optimizer.lr=1e-3"]
TEXT = ["data=text", "data.context=8", "model={name: gpt, width: 8, layers: 1, heads: 2, dropout: 0.1}"]
TEXT += ["trainer={max_steps: 12, batch_size: 4, validate_every_steps: 6, max_val_batches: 3}"]
BRIEF = ["data=digits", "trainer={max_steps: 6, batch_size: 16, max_val_batches: 2}"]
long = lambda *settings: pytest.param(list(settings), marks=pytest.mark.long)  # noqa: E731


def train(*settings):
    return mlrun.train(None, list(settings))


def recorded(run):
    return yaml.safe_load((run.dir / "config.yaml").read_text())["engine"].get("compile")


@pytest.mark.parametrize(
    "settings",
    [
        [*SMALL, "model.dropout=0.3", "metrics=[accuracy,f1]", "trainer.log_every_steps=4", "scheduler=cosine"],
        [
            *SMALL,
            "model.batch_norm=true",
            "trainer.microbatch_size=60",
            "trainer.ema_decay=0.9",
            "trainer.clip_norm=0.1",
        ],
        [*TEXT, "optimizer=adamw", "metrics=[perplexity,accuracy]"],
        [*SMALL, "optimizer=adafactor", "optimizer.lr=1e-3", "trainer.track_grad_norm=2"],
        *(
            long(*SMALL, f"optimizer={name}", "optimizer.lr=1e-3")
            for name in ("sgd", "lamb", "rmsprop", "muon", "schedule_free")
        ),
        long(*BRIEF, "model={name: cnn, channels: [3, 5], batch_norm: true, dropout: 0.2}"),
        long(*BRIEF, "model={name: resnet, channels: [3, 5]}"),
    ],
)
def test_a_compiled_run_agrees_with_a_plain_one(settings):
    assert_agree(settings)


def assert_agree(settings):
    plain, fast = (train(*settings, "dtype=float64", each) for each in (PLAIN, COMPILED))
    assert (recorded(plain), recorded(fast)) == (False, True)
    for name, expected in saved(plain.dir).items():
        np.testing.assert_allclose(saved(fast.dir)[name], expected, rtol=1e-8, atol=1e-10, err_msg=name)
    for ours, theirs in zip(history(fast.dir), history(plain.dir), strict=True):
        assert ours.pop("split") == theirs.pop("split") and ours == pytest.approx(theirs, rel=1e-8)


def test_no_byte_depends_on_how_steps_are_grouped_or_where_a_run_stopped(monkeypatch):
    settings = [*SMALL, COMPILED, "model.dropout=0.3", "metrics=[accuracy,f1]"]
    whole = train(*settings)
    for steps in (1, 4):
        monkeypatch.setattr(compiled, "_SPAN_STEPS", steps)
        assert_same_run(train(*settings).dir, whole.dir)
    count = StepLoop.count

    def stopping(loop, *arguments):
        count(loop, *arguments)
        if loop.progress.step == 19:  # within an epoch, and within what is otherwise one span
            loop.request_stop()

    with monkeypatch.context() as patch:
        patch.setattr(StepLoop, "count", stopping)
        stopped = train(*settings, "run_id=stopped")
    assert (stopped.status, stopped.step) == ("interrupted", 19)
    monkeypatch.setattr(compiled, "_SPAN_STEPS", 64)
    # The command does not repeat the choice, which the run has recorded.
    assert_same_run(train(*(each for each in settings if each != COMPILED), "run_id=stopped").dir, whole.dir)


def test_a_divergence_is_reported_at_its_own_step(cli):
    settings = [*SMALL, "optimizer=sgd", "optimizer.lr=1e18"]
    plain, fast = (cli("train", *settings, each, "--json", status=1)["error"] for each in (PLAIN, COMPILED))
    assert "not finite at step" in fast and fast == plain


@pytest.mark.parametrize(
    ("settings", "expected"),
    [([], False), (["trainer.epochs=2000"], True), (["trainer.epochs=2000", "engine.trace=false"], False)],
)
def test_a_run_is_compiled_where_that_pays(settings, expected, project):
    task = assemble(load_config(None, [*SMALL, *settings])[0], project)
    assert task.config.engine.compile is task.engine.compile is expected
    assert ("compiled" in task.describe()["engine"]) is expected


def test_a_run_that_recorded_no_choice_goes_on_plain(cli):
    settings = [
        *SMALL,
        "scheduler=constant",
        "trainer.early_stop_patience=1",
        "trainer.monitor=val/loss",
        "trainer.mode=max",
    ]
    old = train(*settings, "trainer.epochs=1", "run_id=old")
    shutil.copytree(old.dir, old.dir.with_name("plain"))
    config, record = old.dir / "config.yaml", json.loads((old.dir / "run.json").read_text())
    config.write_text(config.read_text().replace("  compile: false\n", ""))
    record["settings"] = record["settings"].replace(',"compile":false', "")
    (old.dir / "run.json").write_text(json.dumps(record))
    assert recorded(old) is None
    for name in ("old", "plain"):
        cli("resume", name, "trainer.epochs=2000")
    assert not recorded(old)
    assert_same_run(old.dir, old.dir.with_name("plain"))


OWN = """
from mlrun import nn
from mlrun.autograd import Function

class Twice(Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: 2 * grad)

class Net(nn.Module):
    def __init__(self):
        self.layer = nn.Linear(64, 10)

    def forward(self, x):
        return Twice.apply(self.layer(x.flatten(1)))
"""


def test_what_the_compiler_does_not_cover_runs_plain(project, cli):
    Path("uncovered.py").write_text(OWN)
    settings = ["data=digits", "model._target_=uncovered.Net", "trainer.epochs=2000"]
    assert "compiled" not in cli("train", *settings, "--dry-run").output
    with pytest.raises(InputError, match="does not cover the Function Twice"):
        train(*settings, COMPILED)
    with pytest.raises(InputError, match="needs a traced model"):
        train(*SMALL, COMPILED, "engine.trace=false")


def test_the_checks_run_on_the_code_that_the_run_would_use(monkeypatch):
    settings = [*SMALL, "trainer.epochs=2000", "model.hidden=[5]"]
    assert gradcheck(None, settings)
    compiled._routine.cache_clear()
    right = RULES["relu"]
    monkeypatch.setitem(RULES, "relu", right._replace(backward=lambda *values: right.backward(*values) * 1.01))
    report = gradcheck(None, settings)
    compiled._routine.cache_clear()
    assert not report and report.checks[-1].name == "relu"
    assert gradcheck(None, [*settings, PLAIN])


@pytest.mark.long
def test_verify_sets_compiled_code_beside_the_plain_executor():
    report = verify(None, [*SMALL, "trainer.epochs=2000"])
    assert all(check.status == "passed" for check in report.checks)
    assert any("numpy and compiled numpy within" in check.detail for check in report.checks)


def test_a_stacked_trial_has_the_bytes_that_it_has_alone(cli):
    swept = cli("sweep", *SMALL, COMPILED, "model.dropout=0.1,0.2", "seed=0,1", "launcher.workers=1", "--json")
    folders = [Path(trial["dir"]) for trial in swept["trials"]]
    assert all(len(json.loads((folder / "run.json").read_text())["stack"]) == 4 for folder in folders)
    for folder in folders[::3]:
        assert_same_run(mlrun.train(folder / "config.yaml").dir, folder)


@pytest.mark.parametrize(
    ("settings", "jobs"),
    [
        ([], [8]),
        (["sweep.stack=false"], [1] * 8),
        (["trainer.epochs=100000"], [1] * 8),
        (["data.split_seed=0,1"], [8, 8]),
    ],
)
def test_short_trials_share_a_job(settings, jobs, cli, monkeypatch):
    submitted = []
    monkeypatch.setattr(Slurm, "check", lambda *arguments: None)
    monkeypatch.setattr(Slurm, "cluster", classmethod(lambda cls: None))
    monkeypatch.setattr(Slurm, "status", classmethod(lambda *arguments: None))
    monkeypatch.setattr(Slurm, "submit", lambda self, jobs, _: submitted.extend(jobs) or map(str, range(len(jobs))))
    folder = Path(cli("sweep", *SMALL, "seed=range(8)", "launcher=slurm", *settings, "--detach", "--json")["dir"])
    assert [len(job.folders) for job in submitted] == jobs
    if not settings:
        decode_job(submitted[0].encode()).run(StopRequest())
        records = [read_run(trial).record for trial in submitted[0].folders]
        assert {(each.status, len(each.stack)) for each in records} == {("completed", 8)}
        assert read_run(folder).status == "completed"


STEPPED = """
def loss(output, y, step):
    return ((output[:, 0] - y.reshape(-1)) ** 2) * (1 + step * 0.1)
"""


@pytest.mark.parametrize(
    "more",
    [["model=mlp", "model.batch_norm=true", "loss._target_=stepped.loss"], long("model=tabular", "data.weight=w")],
)
def test_a_table_with_a_short_last_batch_agrees_too(more):
    Path("stepped.py").write_text(STEPPED)
    a, b, w = np.random.default_rng(0).uniform(1, 2, (3, 90))
    rows = np.stack([a, b, w, 100 * a * b + w], 1)
    np.savetxt("table.csv", rows, "%.4f", ",", header="a,b,w,y", comments="")
    table = ["data=table", "data.path=table.csv", "data.target=y", "metrics=[mae,r2]"]
    assert_agree([*table, *more, "trainer.epochs=2", "trainer.batch_size=16"])
