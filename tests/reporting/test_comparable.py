import shutil

import pytest

import mlrun
from mlrun.reporting.entries import Entry
from mlrun.reporting.report.page import report_data

QUICK = "trainer.epochs=2"


def rows_of(found):
    return [row["runs"] for row in found["rows"]]


@pytest.mark.parametrize(
    "repeats", [[["seed=0"], ["seed=1"], ["seed=2"]], [["data.folds=3", f"data.fold={fold}"] for fold in range(3)]]
)
def test_runs_on_a_file_that_changed_between_them_are_not_averaged(plants, cli, repeats):
    plants(QUICK, "run_id=a", *repeats[0])
    plants(QUICK, "run_id=b", *repeats[1])
    assert rows_of(cli("compare", "--json")) == [["a", "b"]]
    plants(QUICK, "run_id=c", *repeats[2], labels=("fern", "ivy", "moss", "oak", "yew"))
    found = cli("compare", "--json")
    assert rows_of(found) == [["a", "b"], ["c"]]
    assert found["keys"] == ["data_fingerprint"]
    assert "The data differs" in cli("compare").stderr


def test_runs_of_edited_code_are_not_averaged(cli, project):
    cli("init")
    for seed in range(3):
        mlrun.train("config.yaml", ["trainer.max_steps=2", f"seed={seed}", f"run_id=s{seed}"])
        if seed == 1:
            (project / "model.py").write_text((project / "model.py").read_text().replace("relu", "tanh"))
    found = cli("compare", "--json")
    assert sorted(rows_of(found)) == [["s0", "s1"], ["s2"]]
    assert found["keys"] == ["code_fingerprint"]
    assert "The code differs" in found["notes"][0]


def test_different_losses_are_ranked_by_a_metric_that_they_share(plants, cli):
    settings = {"small": ["loss.delta=0.001", "optimizer.lr=1e-5"], "large": ["loss.delta=1"], "mid": ["loss.delta=.1"]}
    runs = [plants("loss=huber", *each, f"run_id={name}", target="mass") for name, each in settings.items()]
    by = {name: sorted(runs, key=lambda run: run.best["metrics"][name]) for name in ("val/loss", "val/mae")}
    assert by["val/loss"][0].id == by["val/mae"][-1].id == "small"
    found = cli("compare", "--json")
    assert rows_of(found) == [[run.id] for run in by["val/mae"]]
    assert {row["ranked_by"] for row in found["rows"]} == {"val/mae"}
    assert report_data(list(map(Entry.of, runs)))["goal"] == ("val/mae", "min")


def test_runs_that_share_no_measure_or_no_data_are_not_ranked_together(plants, cli):
    runs = [plants(QUICK, "metrics=[]", "loss=huber", f"loss.delta={delta}", target="mass") for delta in (1, 0.001)]
    found = cli("compare", "--json")
    assert rows_of(found) == [[run.id] for run in runs]
    assert "only among those like it" in found["notes"][0]
    runs = [plants(QUICK, target=target) for target in ("mass", "height")]
    assert report_data(list(map(Entry.of, runs)))["goal"] is None
    shutil.copy("plants.csv", "copy.csv")
    runs[1] = plants(QUICK, "data.path=copy.csv", target="mass")
    assert report_data(list(map(Entry.of, runs)))["goal"] == ("val/loss", "min")


def test_a_score_stands_beside_the_settings_that_earned_it(plants, cli):
    plants("run_id=plain", "optimizer.lr=0.002")
    run = plants("run_id=changed")
    resumed = mlrun.resume(run, ["trainer.epochs=8", "optimizer.lr=50"])
    assert resumed.best == run.best
    row = next(row for row in cli("compare", "--json")["rows"] if row["runs"] == ["changed"])
    assert row["config"] == {"optimizer.lr": 0.05}
    assert f"optimizer.lr 0.05 to 50 after step {run.step}" in cli("compare").stdout
    assert [each["id"] for each in cli("ls", "--where", "optimizer.lr=0.05", "--json")] == ["changed"]
    listed = cli("ls", "--column", "optimizer.lr").stdout.splitlines()
    assert listed[2].split()[-2:] == ["0.05", "optimizer.lr,trainer.epochs"]
    assert "best used  optimizer.lr=0.05" in cli("show", "changed").stdout
    assert cli("show", "changed", "--json")["config"]["optimizer.lr"] == 50


def test_a_changed_run_is_averaged_only_with_those_changed_alike(plants, cli):
    plants("run_id=straight", "optimizer.lr=0.01", "seed=2")
    for seed in (0, 1):
        run = plants(QUICK, f"run_id=s{seed}", "optimizer.lr=1e-4", f"seed={seed}")
        assert mlrun.resume(run, ["trainer.epochs=6", "optimizer.lr=0.01"]).best["step"] > run.step
    assert sorted(rows_of(cli("compare", "--json"))) == [["s0", "s1"], ["straight"]]


def test_runs_whose_starting_weights_were_replaced_are_not_averaged(plants, cli):
    for seed, name in enumerate("abc"):
        if name != "b":
            shutil.copy(plants(QUICK, f"seed={seed}").dir / "checkpoints/best.safetensors", "start.safetensors")
        plants(QUICK, f"seed={seed}", f"run_id={name}", "trainer.init_from=start.safetensors")
    assert rows_of(cli("compare", "a", "b", "--json")) == [["a", "b"]]
    found = cli("compare", "a", "b", "c", "--json")
    assert (sorted(rows_of(found)), found["keys"]) == ([["a", "b"], ["c"]], ["init_fingerprint"])
