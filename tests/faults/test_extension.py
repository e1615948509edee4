"""Making a run with a warmup-stable-decay schedule longer."""

import pytest

import mlrun
from faults.harness import FOLDER, each_stage, interrupt, train
from support import assert_same_run, history, on_engines

# Of 10 steps, the last 3 decay. Neither a validation nor a counted save falls on step 7.
WSD = ["scheduler=wsd", "scheduler.decay_fraction=0.3", "trainer.checkpoint_every_steps=null", "run_id=a"]


def longer_from_the_start(*settings):
    return train(*WSD, *settings, "trainer.epochs=10", "runs_dir=whole").dir


@on_engines("numpy")
def test_it_ends_on_the_bytes_of_a_run_that_was_that_long(engine, caplog):
    train(*WSD, *engine, "trainer.epochs=5")
    ended = (FOLDER / "checkpoints/last.safetensors").read_bytes()
    mlrun.resume("a", ["trainer.epochs=7"])
    assert "goes back to step 7" in caplog.text and "jumps" not in caplog.text
    run = mlrun.resume("a", ["trainer.epochs=10"])
    assert_same_run(FOLDER, longer_from_the_start(*engine))
    assert (FOLDER / "checkpoints/ended-000000010-last.safetensors").read_bytes() == ended
    assert run.record.changes[0] == {"step": 7, "key": "trainer.epochs", "old": 5, "new": 7}


@pytest.mark.parametrize("step", [5, 9])
def test_so_does_one_that_was_stopped_before_or_in_its_decay(step):
    interrupt(step, lambda: train(*WSD, "trainer.epochs=5"))
    assert_same_run(train(*WSD, "trainer.epochs=10").dir, longer_from_the_start())


def test_so_does_a_fork_and_its_source_stays():
    short = train(*WSD, "trainer.epochs=5")
    assert_same_run(mlrun.fork("a", ["trainer.epochs=10"]).dir, longer_from_the_start())
    assert history(short.dir, "train")[-1]["step"] == 10


def test_a_fork_from_the_plateau_is_a_shorter_run():
    train(*WSD, "trainer.epochs=10", "trainer.keep_checkpoints=20")
    assert_same_run(mlrun.fork("a", ["trainer.epochs=5"], step=6).dir, train(*WSD, "trainer.epochs=5", "run_id=b").dir)


@pytest.mark.long
def test_a_kill_at_every_stage_of_going_back():
    unbroken = train(*WSD, "trainer.epochs=6", "runs_dir=whole")
    train(*WSD, "trainer.epochs=5")
    for _ in each_stage(lambda: mlrun.resume("a", ["trainer.epochs=6"])):
        made = "epochs: 6\n" in (FOLDER / "config.yaml").read_text()
        assert mlrun.resume("a", [] if made else ["trainer.epochs=6"]).metrics == unbroken.metrics
        assert_same_run(FOLDER, unbroken.dir)
