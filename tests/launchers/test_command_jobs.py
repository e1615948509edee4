"""What launchers and resumes learn of a command from its Runner."""

import shutil
import sys

import pytest

import mlrun
from mlrun.config.schema import load_config
from mlrun.experiment.execute import Observer
from mlrun.experiment.resume import resume_run
from mlrun.settings import SettingError
from mlrun.tasks.needs import resources_of

COMMAND = ["--", sys.executable, "script.py"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["launcher.nodes=2"], "so set engine.num_nodes=2 too"),
        (["launcher.nodes=2", *COMMAND], "but this runs on one node"),
        (["launcher.gpus_per_node=2", "engine=torch"], "set engine.devices=2"),
        (["launcher.gpus_per_node=2", "command.gpus=1", *COMMAND], "set command.gpus=2"),
        (["command.gpus=2", *COMMAND], "command.gpus is more than the job would get"),
    ],
)
def test_slurms_refusal_names_a_key_that_applies(project, monkeypatch, settings, message):
    monkeypatch.setattr(shutil, "which", lambda name: name)
    config = load_config(None, ["launcher=slurm", *settings])[0]
    with pytest.raises(SettingError, match=message):
        config.launcher.check(resources_of(config), project)


def test_current_code_replaces_edited_files_and_drops_deleted_ones(project):
    (project / "script.py").write_text("raise SystemExit(3)")
    (project / "gone.py").touch()
    with pytest.raises(mlrun.RunError):
        mlrun.train(None, ["run_id=r", *COMMAND])
    (project / "script.py").write_text("print('epoch 1 val_loss: 0.5')")
    (project / "gone.py").unlink()
    run = resume_run(project / "runs/r", [], Observer(), current_code=True)
    assert run.status == "completed" and not run.record.checkpointed
    assert [path.name for path in (run.dir / "code").iterdir()] == ["script.py"]
    assert [change["key"] for change in run.record.changes] == ["code/script.py"]
