"""Two processes that want one run."""

import json

import pytest

import mlrun
from faults.harness import FOLDER, contents, interrupt, train
from support import after_step, assert_same_run, launch, on_engines


@on_engines("numpy")
@pytest.mark.parametrize("begun", [pytest.param(False, marks=pytest.mark.long), True], ids=["new", "interrupted"])
def test_of_several_launches_under_one_name_one_writes(engine, begun):
    settings = [*engine, "trainer.epochs=20", "run_id=a"]
    if begun:
        interrupt(3, lambda: train(*settings))
    for process in [launch("train", "conf=small.yaml", *settings) for _ in range(3)]:
        messages = process.communicate()[1]
        refused = "is still running" in messages or "Choose another run_id" in messages
        assert process.returncode == (2 if refused else 0), messages
    assert [path.name for path in FOLDER.parent.iterdir()] == ["a"]
    assert_same_run(FOLDER, train(*settings, "runs_dir=whole").dir)


@on_engines("numpy")
def test_a_frozen_process_that_wakes_leaves_alone_the_run_that_another_host_has_finished(engine):
    finished = {}

    def finish_elsewhere():
        record = json.loads((FOLDER / "run.json").read_text())
        (FOLDER / ".lock").unlink()  # as on a network file system, its lock means nothing to the other
        (FOLDER / "run.json").write_text(json.dumps(record | {"host": "frozen", "heartbeat": 0}))
        process = launch("resume", "a")
        assert "Completed" in process.communicate()[1]
        finished.update(contents(FOLDER))

    with pytest.MonkeyPatch.context() as patch, after_step(3, finish_elsewhere):
        patch.setattr("mlrun.runs.writer.RunWriter._beat", lambda writer: None)
        with pytest.raises(mlrun.RunError, match="taken over"):
            train(*engine, "run_id=a")
    assert contents(FOLDER) == finished
    assert_same_run(FOLDER, train(*engine).dir)
