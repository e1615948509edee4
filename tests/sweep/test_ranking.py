"""What a sweep ranks by, and what it refuses to rank."""

import statistics
from pathlib import Path

import numpy as np
import pytest

import mlrun
from mlrun.errors import InputError
from mlrun.reporting.comparable import hidden_differences, rankings
from mlrun.reporting.entries import gather
from mlrun.runs.run import read_run, set_status
from mlrun.sweep import driver
from mlrun.sweep.local.machine import divide, find_gpus
from mlrun.sweep.planning import make_plan
from mlrun.sweep.search import Sampler
from mlrun.sweep.state import SweepState, Trial
from support import history

TABLE = "data=table data.path=a.csv data.target=y"
OWN = """
import numpy as np
from mlrun import nn

class Net(nn.Module):
    def __init__(self, width=2, kl_weight=0.0):
        super().__init__()
        self.layer = nn.Linear(2, 2)

    def forward(self, x):
        return self.layer(x)

def build():
    return Net()

def build_lazily():
    import torch
    return torch.nn.Linear(2, 2)

def scaled(output, y, scale=1.0):
    return scale * output.sum()

def line(scale=1.0, shift=0.0):
    x = np.linspace(-1, 1, 40)[:, None]
    return {"train": (x[::2] + shift, scale * x[::2]), "val": (x[1::2] + shift, scale * x[1::2])}

def rows():
    return {"train": (np.eye(2), np.arange(2))}
"""
LIT = """
class LightningModule:
    __module__ = "lightning"

class Lit(LightningModule):
    def __init__(self, lr=0.1, label_smoothing=0.0): ...
"""


@pytest.fixture(autouse=True)
def files(project):
    source = np.random.default_rng(0)
    x = source.normal(size=(120, 2))
    rows = np.column_stack([x, x @ [2, -1] + source.normal(size=120)])
    for name in "abv":
        np.savetxt(f"{name}.csv", rows, delimiter=",", header="u,v,y", comments="")
    Path("own.py").write_text(OWN)
    Path("lit.py").write_text(LIT)


def plan_of(arguments):
    return make_plan(None, arguments.split())[0]


def test_huber_deltas_are_ranked_by_their_error_and_not_by_their_losses(ask):
    settings = ["model=mlp", "optimizer=sgd", "optimizer.lr=0.02", "trainer.epochs=5", "launcher.workers=1"]
    sweep = ask("sweep", *TABLE.split(), *settings, "loss=huber", "loss.delta=0.01,0.1,1")
    errors, losses = (
        [min(record[name] for record in history(trial["dir"], "val")) for trial in sweep["trials"]]
        for name in ("mae", "loss")
    )
    assert (np.argmin(errors), np.argmin(losses)) == (2, 0)
    assert (sweep["monitor"], sweep["best"]["id"], sweep["best"]["mean"]) == ("val/mae", "t0002", min(errors))
    assert "monitor: val/mae" in Path(sweep["best"]["config"]).read_text()
    assert "ranked by val/mae" in ask("show", "latest")["notes"][0]


@pytest.mark.parametrize(
    ("arguments", "monitor"),
    [
        ("loss.label_smoothing=0,0.1", "val/accuracy"),
        ("loss.class_weights=null,balanced metrics=[f1,accuracy]", "val/f1"),
        ("loss.label_smoothing=interval(0,0.5) sweep.trials=3 sweep.pruner=median", "val/accuracy"),
        ("loss.label_smoothing=0,0.1 sweep.sampler=random sweep.trials=1", "val/accuracy"),
        ("vars.s=0,0.1 loss.label_smoothing=${vars.s}", "val/accuracy"),
        ("data=text model=gpt loss.label_smoothing=0,0.1", "val/perplexity"),
        (f"{TABLE} loss=mse,mae", "val/mae"),
        (f"{TABLE} loss._target_=own.scaled loss.scale=1,2", "val/mae"),
        ("data=table data.target=y data.path=a.csv,b.csv data.val_path=v.csv", "val/mae"),
        ("model._target_=own.Net loss=model model.kl_weight=0,1", "val/accuracy"),
        ("model._target_=own.Net loss=model model.kl_weight=0,1 trainer.monitor=val/loss", None),
        ("model._target_=own.Net model.kl_weight=0,1", None),
        ("model._target_=lit.Lit model.lr=0.1,0.2", None),
        ("loss.label_smoothing=0,0.1 trainer.monitor=val/accuracy", None),
        ("optimizer.weight_decay=0,0.1 data.folds=3", None),
        ("data=table data.path=a.csv data.target=y,u trainer.monitor=val/r2", None),
        ("data=table data.target=y data.path=a.csv,b.csv trainer.monitor=val/loss", None),
        ("data.val_fraction=0 seed=0,1", None),
        ("trainer.batch_size=8,16", None),
        ("trainer.max_val_batches=2 optimizer.lr=0.1,0.2", None),
        (f"{TABLE} data.positive=p,q", None),
        (f"{TABLE} data.positive=p,q loss.label_smoothing=0,0.1 metrics=[f1,accuracy]", "val/accuracy"),
        ("data.val_fraction=0 optimizer.lr=0.1,0.2 trainer.monitor=train/loss", None),
    ],
)
def test_trials_get_a_monitor_that_they_share(arguments, monitor):
    assert plan_of(arguments).monitor == monitor


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("loss.label_smoothing=0,0.1 trainer.monitor=val/loss", "not comparable.*val/accuracy"),
        ("loss.label_smoothing=0,0.1 metrics=[]", "not comparable"),
        ("data._target_=own.rows loss._target_=own.scaled loss.scale=1,2", "not comparable"),
        ("model._target_=lit.Lit model.label_smoothing=0,0.1", "leaves the loss as it is"),
        ("data=table data.path=a.csv data.target=y,u", "data.target differs"),
        ("data=table data.path=a.csv data.target=y,u trainer.monitor=val/loss", "data.target differs"),
        (f"{TABLE} data.weight=null,u", "data.weight differs"),
        (f"{TABLE} data.group_by=null,u", "different rows"),
        ("data=table data.target=y data.path=a.csv,b.csv", "different rows"),
        ("data.val_fraction=0.1,0.5", "data.val_fraction differs.*different rows"),
        ("trainer.max_val_batches=1,null", "max_val_batches differs.*different rows"),
        ("trainer.max_val_batches=2 trainer.batch_size=8,16", "batch_size differs.*different rows"),
        (f"{TABLE} data.positive=p,q trainer.monitor=val/f1", "different classes"),
        ("data=text model=gpt data.unit=bytes,chars", "data.unit differs"),
        ("data.val_fraction=0 optimizer.lr=0.1,0.2", "memorises"),
        ("data.val_fraction=0.2,0 engine=torch launcher=slurm", "memorises"),
    ],
)
def test_a_sweep_with_no_shared_measure_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        driver.start_sweep(*make_plan(None, arguments.split()), "", driver.SweepObserver())
    assert not Path("runs").exists()


def test_own_data_whose_argument_shrinks_the_targets_does_not_win_by_that(ask):
    cases = "sweep.cases=[{data.scale: 1.0}, {data.scale: 0.01}, {data.shift: 0.5}]"
    sweep = ask("sweep", "data._target_=own.line", cases, "trainer.epochs=1", "launcher.workers=1", status=1)
    assert [trial["status"] for trial in sweep["trials"]] == ["completed", "failed", "completed"]
    assert "validation targets are not those of t0000" in sweep["trials"][1]["error"]
    set_status(Path(sweep["trials"][0]["dir"]), "completed", notes=["Mind this."])
    assert "t0000: Mind this." in ask("show", "latest")["notes"]


def test_compare_ranks_runs_apart_that_score_different_validation_rows(ask):
    quick = ["trainer.epochs=1", "trainer.batch_size=100", "model.hidden=[4]"]
    for limit in ("1", "null"):
        mlrun.train("digits_mlp", [*quick, f"trainer.max_val_batches={limit}"])
    entries = gather([], Path("runs"))
    assert len(rankings(entries, hidden_differences(entries))) == 2


def test_own_data_without_validation_has_no_winner(ask):
    sweep = ask("sweep", "data._target_=own.rows", "optimizer.lr=0.1,0.2", "launcher.workers=1", status=1)
    assert sweep["best"] is None
    assert all("memorises" in trial["error"] and trial["step"] == 0 for trial in sweep["trials"])


def test_a_swept_key_that_moves_the_validation_rows_is_refused():
    lines = Path("a.csv").read_text().splitlines()
    Path("a.csv").write_text("\n".join([*lines[:5], "1,2,-999", *lines[5:]]))
    with pytest.raises(InputError, match="missing changes which rows are held out"):
        plan_of(f"{TABLE} data.missing=[],['-999']")
    assert plan_of(f"{TABLE} data.ignore=[],[u]").monitor is None


def test_a_trial_that_was_resumed_alone_is_ranked_with_the_settings_that_earned_its_score(ask):
    quick = ["conf=digits_mlp", "trainer.epochs=1", "trainer.batch_size=500", "scheduler=constant"]
    sweep = ask("sweep", *quick, "optimizer.lr=1e-6,1e-3", "launcher.workers=1", "run_id=s")
    assert sweep["best"]["id"] == "t0001"
    ask("resume", "s/t0000", "optimizer.lr=0.01", "trainer.epochs=4")
    best = ask("show", "s")["best"]
    assert (best["overrides"], best["changed"]) == ({"optimizer.lr": 0.01, "trainer.epochs": 4}, True)
    assert read_run(Path("runs/s")).record.winner == best["id"] == "t0000"


def test_tpe_keeps_away_from_the_trials_that_are_running(project):
    """Eight proposals with no result between them, beside eight that are each made unaware of the others."""

    def nearest(points):
        return statistics.mean(min(abs(a - b) for b in points if b != a) for a in points)

    def spread(seed, aware):
        plan, proposed = plan_of(f"vars.x=interval(0,1) sweep.trials=28 sweep.seed={seed}"), []
        state = SweepState(project / f"{seed}{aware}", plan)
        state.folder.mkdir()
        sampler = Sampler(state)
        for index in range(28):
            (x,) = sampler.propose(index)
            if index < 20:
                state.trials[index] = Trial("completed", value=abs(x - 0.3))
                continue
            proposed.append(x)
            if not aware:
                sampler._told.add(index)
        return nearest(proposed)

    assert sum(spread(seed, True) for seed in range(4)) > 1.5 * sum(spread(seed, False) for seed in range(4))


@pytest.mark.parametrize(
    ("arguments", "workers"),
    [
        ("model._target_=own.Net", 8),
        ("model._target_=own.build", 8),
        ("data._target_=own.rows", 8),
        ("model._target_=own.Net engine=torch", 1),
        ("model._target_=own.build_lazily", 1),
        ("model._target_=lit.Lit", 1),
    ],
)
def test_a_gpu_limits_the_workers_only_of_a_model_that_will_use_it(monkeypatch, arguments, workers):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    plan = plan_of(f"{arguments} seed=0,1")
    assert len(divide(plan, 100, 8, find_gpus() if plan.layout.gpu else [])) == workers
