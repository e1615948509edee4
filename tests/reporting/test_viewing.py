import csv
import io
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlrun
from mlrun.cli.ls import ls
from mlrun.reporting.curves import Curve, read_curves, thinned
from support import command, launch, logged_step, wait_until

ODD = ("<script>", "[red]", "=1+1")
ODD_TAGS = "tags=['=1+1','<script>','[red]']"


def ids(listed):
    return [each["id"] for each in listed]


def test_ls_filters_and_sorts(plants, cli):
    runs = [
        plants(f"run_id={name}", f"optimizer.lr={lr}", f"tags=[{name},all]")
        for name, lr in zip("abc", (1e-2, 1e-4, 1e-1), strict=True)
    ]
    loss = {run.id: run.best["metrics"]["val/loss"] for run in runs}
    assert ids(cli("ls", "--sort", "val/loss", "--json")) == sorted(loss, key=loss.get)
    assert ids(cli("ls", "--sort", "-optimizer.lr", "-n", 2, "--json")) == ["c", "a"]
    assert ids(cli("ls", "-n", 1, "--json")) == ["c"]
    assert ids(cli("ls", "--where", "optimizer.lr=1e-4", "--where", "model=m*", "--json")) == ["b"]
    assert ids(cli("ls", "--where", f"val/loss<{loss['b']}", "--where", "model.hidden=[8]", "--json")) == ["a", "c"]
    assert ids(cli("ls", "--tag", "all", "--tag", "a", "--status", "completed,lost", "--json")) == ["a"]
    assert cli("ls", "--status", "failed", "--json") == []
    assert "Did you mean 'optimizer.lr'?" in cli("ls", "--where", "lr=1", status=2).stderr
    assert "Did you mean 'failed'?" in cli("ls", "--status", "faild", status=2).stderr
    assert "cannot read" in cli("ls", "--where", "val/loss<low", status=2).stderr


def test_compare_gives_the_differing_keys_and_the_mean_over_seeds(plants, cli):
    runs = {(lr, seed): plants(f"optimizer.lr={lr}", f"seed={seed}") for lr in (1e-4, 0.1) for seed in (0, 1, 2)}
    found = cli("compare", "--json")
    assert found["keys"] == ["optimizer.lr"]
    for row, lr in zip(found["rows"], (0.1, 1e-4), strict=True):
        losses = [runs[lr, seed].best["metrics"]["val/loss"] for seed in (0, 1, 2)]
        assert row["config"] == {"optimizer.lr": lr}
        expected = {"mean": np.mean(losses), "std": np.std(losses, ddof=1), "count": 3}
        assert row["metrics"]["val/loss"] == pytest.approx(expected)
    assert cli("compare", "--no-group", "--json")["keys"] == ["seed", "optimizer.lr"]
    first = next(csv.DictReader(io.StringIO(cli("compare", "--format", "csv").stdout)))
    assert float(first["val/loss std"]) == found["rows"][0]["metrics"]["val/loss"]["std"]
    plants("optimizer.lr=0.1", "seed=0")  # the same seed again is no further evidence
    assert sorted(len(row["runs"]) for row in cli("compare", "--json")["rows"]) == [1, 3, 3]


def test_users_text_stays_text_and_fits_80_columns(plants, cli, project, terminal):
    plants(ODD_TAGS, "run_id=odd", "vars.note='=2+2'")
    plants("run_id=even", 'vars.note="a|b\x1b[31m"')
    for arguments in (["ls"], ["show", "odd"], ["compare"]):
        shown = cli(*arguments).stdout
        assert all(text in shown for text in ODD)
        assert "\x1b" not in shown
        assert max(map(len, shown.splitlines())) <= 80
    cli("compare", "--out", "c.csv")
    cells = {cell for row in csv.reader(io.StringIO((project / "c.csv").read_text())) for cell in row}
    assert {"'=1+1, <script>, [red]", "'=2+2"} <= cells
    cli("compare", "--out", "c.md")
    assert r"\<script\>, \[red\]" in (project / "c.md").read_text()
    assert r"a\|b" in (project / "c.md").read_text()


def test_show_has_curves_config_and_the_way_on(plants, cli):
    with pytest.raises(mlrun.RunError):
        plants("optimizer=sgd", "optimizer.lr=1e30", "run_id=hot", target="mass")
    shown = cli("show", "hot").stdout
    assert all(text in shown for text in ("diverged", "mlrun resume runs/hot", "lr=1e+30"))
    run = plants()
    shown = cli("show", "latest").stdout
    assert f"o val {run.metrics['val/loss']:.4g}" in shown
    assert any("\u2801" <= character <= "\u28ff" for character in shown)
    assert cli("show", "latest", "--json")["config"]["model.hidden"] == [8]


def test_no_damage_to_a_record_breaks_a_listing(plants, cli, project, capsys):
    good = plants("run_id=good")
    record = json.loads((good.dir / "run.json").read_text())
    shutil.copytree(good.dir, bad := project / "runs" / "bad")
    (bad / "config.yaml").write_text("a: &a [*a]")
    (bad / "metrics.jsonl").write_text('{"step": 1, "split": "val", "loss": "x"}\n[]\n{"step": 2, "lo')
    for key in record:
        for wrong in (None, 1e300, "x", [{}], {"step": 1, "metrics": {"val/loss": "x"}}):
            (bad / "run.json").write_text(json.dumps(record | {key: wrong}))
            ls(sort="val/loss")
            assert "good" in capsys.readouterr().out
    for content, message in [("{", "damaged"), ("[]", "not written by mlrun"), ('{"format": 99}', "Upgrade mlrun")]:
        (bad / "run.json").write_text(content)
        assert message in cli("ls").stderr
        assert message in cli("show", "bad", status=2).stderr
        assert [row["runs"] for row in cli("compare", "--json")["rows"]] == [["good"]]
    (bad / "run.json").write_text(json.dumps(record))
    (project / "runs" / "foreign").mkdir()
    assert "foreign is not a run folder" in cli("ls").stderr
    for arguments in (["show", "bad"], ["compare"], ["report", "bad"]):
        assert "config.yaml is missing or damaged" in cli(*arguments).stderr


def test_looking_imports_neither_torch_nor_a_runs_code(cli, project):
    cli("init")
    run = mlrun.train("config.yaml", ["trainer.epochs=2"])
    for path in (project / "model.py", run.dir / "code" / "model.py"):
        path.write_text("raise SystemExit('executed')")
    config = run.dir / "config.yaml"
    config.write_text(config.read_text().replace("name: numpy", "name: torch").replace("  trace: true\n", ""))
    script = """
import sys
from mlrun.cli.app import app
app(["ls"], standalone_mode=False)
assert "numpy" not in sys.modules
for name in ("show", "compare", "report"):
    assert not app([name, "latest"], standalone_mode=False)
assert not {"torch", "model"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "never executes" in (project / "report.html").read_text()


def test_rm_asks_first(plants, cli, project):
    run = plants("run_id=a")
    cli("rm", "a", input="n\n", status=1)
    assert "--yes" in cli("rm", "a", status=2).stderr
    cli("rm", "a", "absent", "--yes", status=2)
    (project / "runs" / "foreign").mkdir()
    cli("rm", "foreign", "--yes", status=2)
    assert run.dir.exists()
    (project / "runs" / "link").symlink_to(run.dir)
    cli("rm", "link", "--yes")
    assert (run.dir / "run.json").exists()
    cli("rm", "a", input="y\n")
    assert [path.name for path in (project / "runs").iterdir()] == ["foreign"]


def test_a_live_run_is_followed_and_cannot_be_removed(cli):
    with launch(
        "train", "conf=digits_mlp", "run_id=live", "trainer.epochs=1000000", stderr=subprocess.DEVNULL
    ) as training:
        try:
            wait_until(lambda: logged_step("runs/live") > 0)
            assert "Stop it first" in cli("rm", "live", "--yes", status=2).stderr
            follower = launch("show", "live", "--follow", "--json")
            assert follower.stderr.readline().startswith("running  step")
        finally:
            training.terminate()
    assert json.loads(follower.communicate(timeout=120)[0])["status"] == "interrupted"


def test_a_sweep_is_folded_compared_used_and_removed_whole(cli, project):
    grid = ["optimizer.lr=1e-4,1e-2", "seed=0,1", "trainer.epochs=1", "launcher.workers=1"]
    sweep = json.loads(command("sweep", "conf=digits_mlp", *grid, "--json").stdout)
    assert ids(cli("ls", "--where", "optimizer.lr=0.01", "--json")) == [sweep["id"]]
    assert ids(cli("ls", "--trials", "--where", "seed=1", "--json")) == ["t0001", "t0003"]
    best = cli("compare", "latest", "--json")["rows"][0]
    assert best["metrics"]["val/loss"]["mean"] == pytest.approx(sweep["best"]["mean"])
    assert cli("eval", "latest", "--json")["dir"] == sweep["best"]["dir"]
    assert cli("show", "latest", "--follow", "--json")["status"] == "completed"
    assert "Remove the sweep" in cli("rm", "latest/t0000", "--yes", status=2).stderr
    cli("rm", "latest", "--yes")
    assert not list((project / "runs").iterdir())


@given(st.integers(0, 2**32), st.integers(9, 5000), st.integers(8, 300))
def test_thinning_keeps_ends_and_spikes(seed, count, most):
    generator = np.random.default_rng(seed)
    values = generator.normal(size=count)
    steps, kept = thinned(Curve(list(range(count)), values.tolist()), most)
    assert len(steps) <= most
    assert {0, count - 1, values.argmax(), values.argmin()} <= set(steps)
    assert (np.diff(steps) > 0).all()
    assert (kept == values[steps]).all()


@pytest.mark.parametrize("end", ["", '{"step": 30000, "spl'])
def test_a_long_log_reads_alike_with_a_torn_line(tmp_path, end):
    records = [{"step": n, "split": "train" if n % 10 else "val", "loss": n / 4 if n else None} for n in range(30_000)]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records) + end)
    curve = read_curves(tmp_path)["val/loss"]
    assert curve.steps == list(range(10, 30_000, 10))
    assert curve.values == [step / 4 for step in curve.steps]
