"""A new run from another's checkpoint."""

import shutil
from pathlib import Path

import pytest

import mlrun
from engines.torch.conftest import CONFIGS
from faults.harness import FOLDER, contents, interrupt, train
from support import after_step, assert_same_run, history, on_engines

KEPT = ["run_id=a", "trainer.keep_checkpoints=9"]


@on_engines("numpy")
@pytest.mark.parametrize("step", [0, 3, None])
def test_a_fork_without_changes_ends_as_its_source_did(cli, engine, step):
    train(*engine, *KEPT)
    before = contents(FOLDER)
    forked = cli("fork", "a", *([] if step is None else ["--step", step]), "--json")
    assert forked["status"] == "completed" and forked["id"] != "a"
    assert_same_run(forked["dir"], FOLDER)
    assert contents(FOLDER) == before


@pytest.mark.parametrize("tier", ["torch", pytest.param("lightning", marks=pytest.mark.long)])
def test_a_fork_of_the_users_torch_code(project, tier):
    shutil.copytree(Path(__file__).parents[1] / "engines/torch/user_code", project, dirs_exist_ok=True)
    Path("own.yaml").write_text(CONFIGS[tier])
    mlrun.train("own.yaml", [*KEPT, "trainer.epochs=2", "trainer.checkpoint_every_steps=3"])
    assert_same_run(mlrun.fork("a", step=3).dir, FOLDER)


def test_a_fork_with_a_change_is_the_run_that_was_resumed_with_it(cli):
    train(*KEPT)
    interrupt(3, lambda: train("run_id=resumed"))
    resumed = mlrun.resume("resumed", ["optimizer.lr=0.01"])
    forked = mlrun.fork("a", ["optimizer.lr=0.01", "run_id=b", "runs_dir=elsewhere"], step=3)
    assert forked.dir == Path("elsewhere/b").absolute()
    assert_same_run(forked.dir, resumed.dir)
    assert history(forked.dir) != history(FOLDER)
    assert (forked.record.forked_from, forked.record.changes) == ({"run": "a", "step": 3}, resumed.record.changes)
    shutil.rmtree(FOLDER)
    assert mlrun.resume(forked, ["trainer.epochs=4"]).step == 8


def test_a_live_run_with_frozen_weights_can_be_forked():
    forks, frozen = [], ["model.hidden=[256,600]", "optimizer.groups=[{match: head.3.*, frozen: true}]"]
    with after_step(5, lambda: forks.append(mlrun.fork("a", step=3))):
        train(*KEPT, *frozen)
    assert_same_run(forks[0].dir, FOLDER)


def test_a_fork_may_change_the_seed_and_the_model_but_only_as_it_begins():
    source = train(*KEPT)
    forked = mlrun.fork("a", ["seed=1", "model.dropout=0.5"], step=4)
    assert history(forked.dir, "train")[:4] == history(FOLDER, "train")[:4]
    assert history(forked.dir, "train")[4] != history(FOLDER, "train")[4]
    assert source.best["step"] <= 4 < forked.best["step"]
    with pytest.raises(mlrun.InputError, match="seed cannot change"):
        mlrun.resume(forked, ["seed=2"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--step 5", "no checkpoint of step 5. Choose from 0, 2, 3, 4, 6."),
        ("run_id=a", "exists already"),
        ("optimizer.lr=0.1", "no steps left"),
        ("optimizer.rate=0.1", "optimizer.rate"),
        ("--step 3 model.hidden=[5]", "does not fit"),
        ("--step 3 trainer.batch_size=4", "runs/a/config.yaml"),
        ("--step 2", "runs/a/checkpoints/step-000000002.safetensors is damaged"),
    ],
)
def test_a_refusal_leaves_nothing(cli, arguments, message):
    train(*KEPT)
    with (FOLDER / "checkpoints/step-000000002.safetensors").open("r+b") as file:
        file.seek(-4, 2)
        file.write(b"torn")
    assert message in cli("fork", "a", *arguments.split(), "--json", status=2)["error"]
    assert [path.name for path in Path("runs").iterdir()] == ["a"]
