"""The `command` section: what reaches a script, and what is refused."""

import json
import sys
from pathlib import Path

import pytest

import mlrun
from mlrun.config.schema import load_config
from mlrun.errors import InputError
from mlrun.sweep.local.machine import divide
from mlrun.sweep.planning import make_plan

ECHO = "import json, sys; open('argv.json', 'w').write(json.dumps(sys.argv[1:]))"


def received():
    return json.loads(Path("argv.json").read_text())


def test_values_reach_the_script_as_words_that_no_shell_has_read(script, ask):
    odd = "a b; touch made $(touch made) `touch made` 'é"
    settings = [f"text={odd}", "model=resnet", "model.lr=1e-3", "sizes=[8,16]", "flag=False", "other=true", "seed=3"]
    words = ["{text}", "model={model}", "model.lr={model.lr}", "{sizes}", "--sizes={sizes}", "{flag}", "{other}"]
    words += ["{seed}", "{run_dir}/out", "{{text}}", '{"a": {"b": 1}}', "${paths.root}", "conf=x", "sweep", "--json"]
    run = ask("train", *settings, "--", *script(ECHO), *words)
    expected = [odd, "model=resnet", "model.lr=0.001", "8", "16", "--sizes=[8,16]", "False", "true", "3"]
    rest = ["{text}", '{"a": {"b": 1}}', "${paths.root}", "conf=x", "sweep", "--json"]
    assert received() == [*expected, f"{run['dir']}/out", *rest]
    assert not Path("made").exists()
    again = ask("train", f"conf={run['dir']}/config.yaml", "model=vit")
    assert received() == [odd, "model=vit", *expected[2:], f"{again['dir']}/out", *rest]


def test_digits_with_underscores_stay_a_name_and_a_hydra_section_is_no_placeholder(script, ask):
    ask(
        "sweep",
        "day=2031_05,2031_06",
        "lr=1_000",
        "launcher.workers=1",
        "--",
        *script(ECHO),
        "{day}",
        "{lr}",
        "o={lr:2}",
    )
    assert received() == ["2031_06", "1000", "o={lr:2}"]


def test_a_config_file_runs_its_script_beside_itself(project, script, ask):
    script(ECHO, "lab/echo.py")
    (project / "lab/run.yaml").write_text(
        f"command:\n  run: {sys.executable} echo.py '{{optim.lr}} each' {{amp}}\n"
        "  args: {optim: {lr: 1}, amp: no}\n"
    )
    ask("train", "conf=lab/run.yaml", "optim.lr=2")
    assert json.loads((project / "lab/argv.json").read_text()) == ["2 each", "no"]


def test_a_secret_reaches_the_script_and_no_file_of_the_run(script, ask, monkeypatch):
    monkeypatch.setenv("API_TOKEN", secret := "sk-0123456789abcdef")
    run = ask("train", "--", *script(f"{ECHO}; print(sys.argv)"), "--token", secret)
    assert received() == ["--token", secret]
    assert [path for path in Path(run["dir"]).rglob("*") if path.is_file() and secret in path.read_text()] == []


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ("lr=1 -- PY", r"lr does nothing, since the command has no placeholder for it. Put \{lr\}"),
        ("rate=1 -- PY {rates}", "Did you mean 'rates'"),
        ("-- PY {lr}", r"placeholder \{lr\}, which has no value. Add lr=VALUE"),
        ("optimizer.lr=1 -- PY", "optimizer.lr does nothing"),
        ("trainer.epochs=3 -- PY", "trainer.epochs does nothing"),
        ("engine=torch -- PY", "engine does nothing"),
        ("conf=digits_mlp -- PY", "does nothing for a command"),
        ("conf=trained.yaml -- PY", "trained.yaml, line 1: trainer.clip_norm does nothing for a command"),
        ("lr=1 -- PY {lr} run-{lr:.0e}", r"has \{lr:.0e\}, but a placeholder takes no format"),
        ("-- PY {seed:03d}", r"Write \{seed\}"),
        ("seed=1 -- PY", r"no \{seed\}"),
        ("lr=1,2 -- PY {lr}", "several values"),
        ("trainer.monitor=fitness -- PY", "trainer.mode must say"),
        ("command.patterns=(.*) -- PY", "names nothing"),
        ("command.resume=missing-program -- PY", "command.resume begins with 'missing-program'"),
        ("x=a;b -- sh -c echo{x}", "would be read by the shell"),
        ("-- train.py", "Put its interpreter first"),
        ("-- A=1 PY", "write: env A=1"),
        (f"-- {sys.executable} absent.py", "absent.py, which is not in"),
        ("conf=piped.yaml", r"has \|, but no shell reads it"),
        ("lr=1 --", "Nothing follows --"),
        ("python train.py", "goes after --, as in: -- python train.py"),
        ("conf=train.py", "is a script, not a config"),
        ("conf=configs/main.yaml lr=2", r"mlrun train lr=2 -- python app.py lr=\{lr\} hydra.run.dir=\{run_dir\}"),
    ],
)
def test_what_cannot_work_is_refused_before_a_folder_exists(project, train_py, ask, arguments, problem):
    (project / "trained.yaml").write_text("trainer: {clip_norm: 1}")
    (project / "piped.yaml").write_text("command: {run: python train.py | tee log}")
    (project / "configs").mkdir()
    (project / "configs/main.yaml").write_text("lr: 1\n")
    (project / "app.py").write_text("@hydra.main(config_path='configs', config_name='main')\n")
    words = [word for each in arguments.split() for word in (train_py if each == "PY" else [each])]
    with pytest.raises(InputError, match=problem):
        raise InputError(ask("train", *words, status=2)["error"])
    assert not (project / "runs").exists()


def test_what_needs_a_model_is_refused(train_py, ask):
    assert ask("train", "--dry-run", "--", *train_py)["dry_run"] and not Path("runs").exists()
    assert "no model" in ask("gradcheck", "--", *train_py, status=2)["error"]
    run = mlrun.train(None, ["--", *train_py])
    assert not {"model", "data", "optimizer"} & load_config(str(run.dir))[0].tree().keys()
    for arguments in (["eval", run.id], ["fork", run.id], ["export", run.id, "--out", "w.safetensors"]):
        assert "ran a command" in ask(*arguments, status=2)["error"]


def test_a_module_that_parses_arguments_on_import_gets_none(project, monkeypatch):
    (project / "net.py").write_text(
        "import argparse\nfrom mlrun import nn\nargparse.ArgumentParser().parse_args()\n"
        "def build():\n    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))\n"
    )
    monkeypatch.setattr(sys, "argv", ["mlrun", "train", "seed=1"])
    assert mlrun.train(None, ["model._target_=net.build", "trainer.max_steps=1"]).status == "completed"
    assert sys.argv == ["mlrun", "train", "seed=1"]


def test_a_script_sees_as_many_gpus_as_it_asks_for(ask, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    for count, seen in ((0, "\n"), (2, "4,5\n")):
        run = ask("train", f"command.gpus={count}", "--", "printenv", "CUDA_VISIBLE_DEVICES")
        assert Path(run["dir"], "output.log").read_text() == seen


def test_gpus_are_handed_out_and_trials_with_shared_outputs_take_turns(train_py):
    def shares(*settings):
        plan = make_plan(None, ["lr=1,2,3,4", *settings, "--", *train_py, "{lr}"])[0]
        return [share.gpus for share in divide(plan, 4, 8, list("abcd") if plan.layout.gpu else [])]

    assert shares() == [("a",), ("b",), ("c",), ("d",)]
    assert shares("command.gpus=2") == [("a", "b"), ("c", "d")]
    assert shares("command.gpus=0") == [()] * 4
    assert shares("command.outputs=model.pt") == [("a",)]
