"""What scripts rely on: the keys of each command's JSON, and the files of a run. Keys may be added, never removed."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml
from typer.testing import CliRunner

from mlrun.cli.app import app
from support import saved

RUN = "id dir status engine simulated step metrics best"
TINY = "data=arrays data.path=d.npz model.hidden=[4] trainer.epochs=2"
PRINTED = {
    f"train {TINY} run_id=a": RUN,
    f"train {TINY} --dry-run": "dry_run engine simulated metrics",
    "resume a": RUN,
    "cancel a": RUN,
    "eval a --checkpoint last": RUN,
    "show a": f"{RUN} config format tier versions git fingerprint host heartbeat changes",
    "compare a": "keys metrics rows",
    "report a --out r.html": "out bytes runs",
    "predict a d.npz --out p.parquet": "id step rows out",
    "export a --out w.safetensors": "id step out description difference",
    f"gradcheck {TINY}": "passed checks notes",
    f"config {TINY}": "seed dtype runs_dir run_id tags vars engine model data optimizer scheduler loss metrics trainer",
    "init new": "dir created kept",
    "rm a --yes": "removed",
}


@pytest.fixture(autouse=True)
def arrays(project):
    x = np.random.default_rng(0).normal(size=(40, 3))
    splits = ("train", "val", "test")
    np.savez("d.npz", **{f"x_{each}": x for each in splits}, **{f"y_{each}": x.argmax(1) for each in splits})


def printed(command, status=0):
    result = CliRunner().invoke(app, [*command.split(), "--json"], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return json.loads(result.stdout)


def lacking(document, keys):
    return [key for key in keys.split() if key not in document]


def test_each_command_prints_its_keys():
    for command, keys in PRINTED.items():
        assert lacking(printed(command), keys) == [], command


@pytest.mark.parametrize("command", ["train", "sweep", "resume a", "show a", "eval a", "predict a b", "rm a", "verify"])
def test_bad_input_prints_its_error_as_json(command):
    assert printed(command, status=2).keys() == {"error"}


def test_a_sweep_lists_its_trials_and_is_listed_as_a_run():
    sweep = printed(f"train -m {TINY} optimizer=sgd optimizer.lr=0.1,1e30 launcher.workers=1", status=1)
    good, bad = sweep["trials"]
    assert lacking(sweep, "id dir best status counts leaderboard") == lacking(good, f"{RUN} overrides") == []
    assert lacking(bad, f"{RUN} overrides error") == lacking(printed("ls")[0], RUN) == []
    assert (good["overrides"], bad["status"], sweep["best"]["id"]) == ({"optimizer.lr": 0.1}, "failed", good["id"])
    assert Path(good["dir"]).parent == Path(sweep["dir"])


def test_a_run_folder_holds_its_files_and_fields():
    run = printed(f"train {TINY} run_id=a")
    folder = Path(run["dir"])
    assert lacking(run["metrics"], "train/loss val/loss val/accuracy test/accuracy") == []
    assert lacking(run["best"], "step metrics") == []
    assert yaml.safe_load((folder / "config.yaml").read_text())["run_id"] is None
    fields = {
        "run.json": "format status engine tier simulated versions git fingerprint host heartbeat error",
        "data.json": "arrays task classes preprocessing",
    }
    assert [
        key for name, keys in fields.items() for key in lacking(json.loads((folder / name).read_text()), keys)
    ] == []
    first = json.loads((folder / "metrics.jsonl").read_text().splitlines()[0])
    assert lacking(first, "step epoch split time loss accuracy lr") == []
    for which in ("last", "best"):
        assert {name.partition("/")[0] for name in saved(folder, which)} >= {"model", "optimizer"}
