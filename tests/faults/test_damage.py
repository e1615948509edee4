"""Runs that were moved, copied, edited or damaged."""

import json
import os
import random
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import mlrun
from faults.harness import FOLDER, contents, interrupt, train
from mlrun.cli.app import app
from mlrun.runs.run import read_run
from support import after_step, assert_same_run, history, on_engines

FILES = ["data.json", "run.json", "config.yaml", "metrics.jsonl", ".lock"]
FILES += [f"checkpoints/{name}.safetensors" for name in ("last", "best")]
READING = ["ls", "show a", "compare a whole/a", "eval a", "predict a rows.npz --out out.csv"]


@pytest.fixture
def unbroken():
    """Beside it, runs/a is interrupted."""
    interrupt(5, lambda: train("run_id=a"))
    return train("runs_dir=whole", "run_id=a").dir


def damaged(content, flips):
    yield from (None, b"", content[: len(content) // 2], bytes(len(content)), b"[]", b"{}")
    draw = random.Random(0)
    for _ in range(flips if content else 0):
        flipped = bytearray(content)
        flipped[draw.randrange(len(content))] ^= 1 << draw.randrange(8)
        yield bytes(flipped)


def invoke(arguments):
    result = CliRunner().invoke(app, arguments.split(), catch_exceptions=False)
    assert result.exit_code in (0, 2), result.output
    return result


@pytest.mark.parametrize("flips", [2, pytest.param(150, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", FILES)
def test_a_damaged_file_is_mended_or_named(unbroken, name, flips):
    shutil.copytree(FOLDER, "intact")
    for content in damaged((FOLDER / name).read_bytes(), flips):
        shutil.rmtree(FOLDER)
        shutil.copytree("intact", FOLDER)
        (FOLDER / name).unlink() if content is None else (FOLDER / name).write_bytes(content)
        for arguments in READING:
            invoke(arguments)
        before, resumed = contents(FOLDER), invoke("resume a")
        if resumed.exit_code:
            assert name in ("run.json", "config.yaml"), resumed.output
            assert contents(FOLDER) == before
        elif name == "metrics.jsonl":  # which has no checksum
            assert history(FOLDER)[-2:] == history(unbroken)[-2:]
        elif "Note: The best checkpoint" not in resumed.output and not read_run(FOLDER).record.changes:
            assert_same_run(FOLDER, unbroken)
            assert (FOLDER / "data.json").read_text() == (unbroken / "data.json").read_text()


@pytest.mark.parametrize(
    ("key", "old", "new"),
    [
        ("statistics", "std", "stt"),
        ("statistics", ".", ","),
        ("statistics", "0.", "1."),
        ("calibration", "scale", "scald"),
        ("calibration", "1.0", "3.0"),
    ],
)
def test_damage_to_the_numbers_that_predictions_use_is_named(key, old, new):
    train("run_id=a", "loss.class_weights=balanced")
    record = json.loads((FOLDER / "run.json").read_text())
    record[key] = json.loads(json.dumps(record[key]).replace(old, new, 1))
    (FOLDER / "run.json").write_text(json.dumps(record))
    for arguments in ("eval a", "predict a rows.npz"):
        assert f"its '{key}' is missing or wrong" in " ".join(invoke(arguments).output.split())


@pytest.mark.long
def test_a_record_with_any_one_key_missing_or_of_another_type(unbroken):
    shutil.copytree(FOLDER, "intact")
    record = json.loads((FOLDER / "run.json").read_text())
    for key in record:
        for others in ({}, {key: "?" if key == "status" else [1]}):
            shutil.copytree("intact", FOLDER, dirs_exist_ok=True)
            (FOLDER / "run.json").write_text(json.dumps({k: v for k, v in record.items() if k != key} | others))
            invoke("ls")
            invoke("show a")
            resumed = invoke("resume a")
            assert "run.json" in resumed.output if resumed.exit_code else history(FOLDER) == history(unbroken)


@pytest.mark.parametrize("name", FILES)
def test_a_pipe_in_place_of_a_file_hangs_nothing(unbroken, name):
    (FOLDER / name).unlink()
    os.mkfifo(FOLDER / name)
    for arguments in ("ls", "eval a", "resume a"):
        invoke(arguments)


def test_the_lock_is_not_written_through_a_link(unbroken):
    (FOLDER / ".lock").unlink()
    (FOLDER / ".lock").symlink_to(Path("outside").absolute())
    assert invoke("resume a").exit_code == 2
    assert not Path("outside").exists()


def edit(old, new):
    text = (FOLDER / "config.yaml").read_text()
    assert old in text
    (FOLDER / "config.yaml").write_text(text.replace(old, new, 1))


def test_an_edit_of_the_config_is_a_change_like_any_other(unbroken):
    edit("seed: 0", "seed: 1")
    with pytest.raises(mlrun.InputError, match="seed cannot change within a run: it is 0, not 1"):
        mlrun.resume("a")
    edit("seed: 1", "seed: 0")
    edit("lr: 0.3", "lr: 0.2")
    assert mlrun.resume("a").record.changes == [{"step": 5, "key": "optimizer.lr", "old": 0.3, "new": 0.2}]
    edit("epochs: 3", "epochs: 4")
    assert mlrun.resume("a").step == 8


def test_a_setting_that_is_not_a_number_is_no_change():
    interrupt(3, lambda: train("run_id=a", "vars.limit=nan"))
    assert "limit: .nan" in (FOLDER / "config.yaml").read_text()
    assert mlrun.resume("a").record.changes == []


def test_a_key_that_the_record_does_not_know_is_no_change(unbroken):
    record = json.loads((FOLDER / "run.json").read_text())
    settings = json.loads(record["settings"])
    del settings["model"]["dropout"]
    (FOLDER / "run.json").write_text(json.dumps(record | {"settings": json.dumps(settings)}))
    assert_same_run(mlrun.resume("a").dir, unbroken)


@on_engines("numpy")
def test_a_run_that_is_moved_while_it_trains_stops_and_goes_on_in_its_new_place(engine):
    with after_step(3, lambda: FOLDER.rename("moved")), pytest.raises(mlrun.RunError, match="was moved"):
        train(*engine, "run_id=a")
    assert not FOLDER.exists() and read_run(Path("moved")).status == "lost"
    assert_same_run(mlrun.resume("moved").dir, train(*engine).dir)


@on_engines("numpy")
def test_a_copy_of_a_live_run_is_a_run_of_its_own(engine):
    with after_step(4, lambda: shutil.copytree(FOLDER, "runs/copy")):
        train(*engine, "run_id=a")
    before = contents(FOLDER)
    assert read_run(Path("runs/copy")).status == "lost"
    assert_same_run(mlrun.resume("copy").dir, FOLDER)
    assert contents(FOLDER) == before


@pytest.mark.parametrize("step", [3, 6])
@pytest.mark.parametrize("replaced", [False, True], ids=["deleted", "saved from an editor"])
def test_a_log_that_is_taken_away_from_a_live_run_comes_back(step, replaced):
    def take_away():
        (FOLDER / "metrics.jsonl").rename("old")
        if replaced:
            shutil.copy("old", FOLDER / "metrics.jsonl")

    with after_step(step, take_away):
        train("run_id=a")
    assert_same_run(FOLDER, train().dir)


@pytest.mark.parametrize("name", ["last", "best"])
def test_a_checkpoint_that_is_deleted_from_a_live_run(name):
    unbroken = train()
    with after_step(unbroken.best["step"] + 1, lambda: (FOLDER / f"checkpoints/{name}.safetensors").unlink()):
        try:
            train("run_id=a")
        except mlrun.RunError as error:
            assert "best.safetensors is missing" in str(error)
    assert mlrun.resume("a").status == "completed"
    assert history(FOLDER, "val") == history(unbroken.dir, "val")
