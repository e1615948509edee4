import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import mlrun


def test_init_trains_at_once_and_overwrites_nothing(cli, project):
    assert cli("init", "mine", "--json")["created"] == ["config.yaml", "model.py", ".gitignore"]
    assert mlrun.train("mine/config.yaml").metrics["val/accuracy"] > 0.9
    (project / "mine" / "model.py").write_text("edited")
    assert cli("init", "mine", "--json")["created"] == []
    (project / "mine" / "config.yaml").unlink()
    assert "overwrites nothing" in cli("init", "mine", status=2).stderr
    assert (project / "mine" / "model.py").read_text() == "edited"


def test_doctor_gives_the_fix_for_what_is_missing_or_broken(cli, project, monkeypatch):
    version = importlib.metadata.version
    monkeypatch.setattr(importlib.metadata, "version", lambda name: version(name.replace("optuna", "absent")))
    monkeypatch.setenv("PATH", str(project))
    monkeypatch.setenv("PYTHONPATH", str(project))
    (project / "torch.py").write_text("raise ImportError('libtorch is gone')")
    checks = {each["name"]: each for each in cli("doctor", "--json", status=1)["checks"]}
    assert checks["numpy engine"]["status"] == "ok"
    assert "simulated" in checks["popxl engine"]["detail"]
    assert (checks["torch engine"]["status"], checks["slurm"]["status"]) == ("broken", "missing")
    assert "libtorch is gone" in checks["torch engine"]["detail"]
    assert "pip install '.[search]'" in checks["search"]["fix"]
    assert all(each["fix"] for each in checks.values() if each["status"] != "ok")


def test_bash_completes_commands_experiments_and_run_ids(plants):
    plants("run_id=first")
    script = """
eval "$(_MLRUN_COMPLETE=source_bash mlrun)"
offer() { COMP_WORDS=(mlrun "$@"); COMP_CWORD=$#; _mlrun_completion mlrun; echo "${COMPREPLY[*]}"; }
offer pre; offer show fi; offer train conf = digits; offer train engine =
"""
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    done = subprocess.run(["bash", "-c", script], capture_output=True, text=True, env=environment)
    assert done.stdout.splitlines() == ["predict", "first", "digits_cnn digits_mlp", "auto numpy popxl torch"]


def test_the_same_command_again_keeps_the_rules_that_a_run_began_with(plants, cli):
    first = plants("run_id=one", "data.rules=1", "trainer.epochs=1")
    assert plants("run_id=one", "trainer.epochs=2").step == 2 * first.step
    assert cli("show", "one", "--json")["config"]["data.rules"] == 1
