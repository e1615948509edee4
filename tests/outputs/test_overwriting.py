import os
import shutil

import numpy as np
import pytest

import mlrun


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_no_spelling_of_the_training_file_is_written_to(plants, cli, project):
    plants("run_id=one")
    shutil.copy("plants.csv", "new.csv")
    (project / "soft.csv").symlink_to("plants.csv")
    (project / "here").symlink_to(".")
    os.link("plants.csv", "hard.csv")
    before = contents(project / "runs") | {"data": (project / "plants.csv").read_bytes()}
    for out in ("plants.csv", project / "plants.csv", "soft.csv", "hard.csv", "here/plants.csv", "no/../plants.csv"):
        for command in (["predict", "one", "new.csv"], ["compare"]):
            assert "an input of one (data.path)" in cli(*command, "--out", out, status=2).stderr
    assert "read by this command" in cli("predict", "one", "new.csv", "--out", "no/../new.csv", status=2).stderr
    assert contents(project / "runs") | {"data": (project / "plants.csv").read_bytes()} == before


def test_the_data_of_another_run_is_safe_even_after_a_move(plants, cli, project, monkeypatch):
    plants("run_id=one")
    shutil.copy("plants.csv", "other.csv")
    monkeypatch.setenv("TEST_ROWS", str(shutil.copy("plants.csv", project / "held.csv")))
    plants("run_id=two", "data.path=other.csv", "data.test_path=${oc.env:TEST_ROWS}")
    assert "of two" in cli("predict", "one", "plants.csv", "--out", "held.csv", status=2).stderr
    (moved := project / "moved").mkdir()
    for name in ("runs", "plants.csv", "other.csv"):
        shutil.move(name, moved)
    monkeypatch.chdir(moved)
    assert "of two" in cli("predict", "one", "plants.csv", "--out", "other.csv", status=2).stderr


def test_a_runs_own_files_are_safe_and_its_folder_still_takes_results(plants, cli, project):
    plants("run_id=one")
    two = plants("run_id=two")
    (two.dir / "samples.csv").write_text("what the user's model wrote")
    mlrun.resume(two, ["trainer.epochs=7"])
    (project / "link.json").symlink_to("runs/two/run.json")
    before = contents(project / "runs")
    for out in ("runs/one/run.json", "runs/two/evaluation.json", "runs/two/samples.csv", "link.json"):
        assert "keeps" in cli("predict", "one", "plants.csv", "--out", out, status=2).stderr
    cli("export", "one", "--out", "runs/two/checkpoints/best.safetensors", status=2)
    cli("report", "--out", "runs/two/code/page.html", status=2)
    cli("init", "runs/two/code", status=2)
    assert contents(project / "runs") == before
    for _ in range(2):
        for out in ("runs/one/predictions.csv", "predictions.csv"):
            cli("predict", "one", "plants.csv", "--out", out)


def test_export_spares_the_weights_that_a_run_started_from(plants, cli):
    plants("run_id=one")
    cli("export", "one", "--out", "w.safetensors")
    cli("export", "one", "--out", "w.safetensors")
    plants("run_id=two", "trainer.init_from=w.safetensors")
    assert "trainer.init_from" in cli("export", "two", "--out", "w.safetensors", status=2).stderr


@pytest.mark.parametrize("out", ["named.csv", "fixed.csv", "parts/a.csv", "shard-1.csv"])
def test_what_the_users_data_function_reads_is_safe(cli, project, out):
    source = """
import glob
import numpy as np

def load(file, folder, pattern):
    paths = [file, "fixed.csv", *glob.glob(folder + "/*"), *glob.glob(pattern)]
    rows = np.concatenate([np.loadtxt(path) for path in paths])
    return {"train": (rows[:, :2], rows[:, 2]), "val": (rows[:4, :2], rows[:4, 2])}
"""
    (project / "rows.py").write_text(source)
    (project / "parts").mkdir()
    for name in ("named.csv", "fixed.csv", "parts/a.csv", "shard-1.csv"):
        np.savetxt(name, np.random.default_rng(0).normal(size=(8, 3)))
    (project / "c.yaml").write_text("data: {_target_: rows.load, file: named.csv, folder: parts, pattern: shard-*.csv}")
    mlrun.train("c.yaml", ["trainer.epochs=1"])
    assert "would be lost" in cli("compare", "--out", out, status=2).stderr
    for _ in range(2):
        cli("compare", "--out", "parts/table.md")


def test_only_an_earlier_result_of_the_same_command_is_replaced(plants, cli, project):
    plants("run_id=one")
    predict, export = ["predict", "one", "plants.csv", "--keep", "id"], ["export", "one"]
    commands = {"p.csv": predict, "p.json": predict, "p.parquet": predict, "w.safetensors": export}
    commands |= {"c.csv": ["compare"], "c.md": ["compare"], "r.html": ["report"]}
    for name, command in commands.items():
        (project / name).write_text("id,species\n1,fern\n")
        assert "no earlier result" in cli(*command, "--out", name, status=2).stderr
        assert (project / name).read_text() == "id,species\n1,fern\n"
        (project / name).write_text("")
        for _ in range(2):
            cli(*command, "--out", name)
    cli(*predict, "--out", "c.csv", status=2)
    (project / "p.csv").write_text((project / "p.csv").read_text().replace("\n", ",truth\n"))
    cli(*predict, "--out", "p.csv", status=2)
    (project / "v.safetensors.json").write_text('{"notes": "mine"}')
    assert "v.safetensors.json is no earlier" in cli(*export, "--out", "v.safetensors", status=2).stderr


def test_a_continuation_replaces_only_one_of_the_same_prompt(cli, project):
    (project / "words.txt").write_text("to be or not to be " * 40)
    small = ["data.context=8", "model.width=8", "model.layers=1", "model.heads=1", "trainer.max_steps=1"]
    mlrun.train(None, ["data=text", "data.path=words.txt", "model=gpt", *small])
    for prompt, status in (("to be", 0), ("to be", 0), ("or not", 2)):
        cli("predict", "latest", "--prompt", prompt, "--length", 3, "--out", "made.txt", status=status)
