"""Real processes, stopped by real signals."""

import json
import random
import signal
import subprocess
import time

import pytest

import mlrun
from mlrun.runs.run import read_run
from support import assert_same_run, command, launch, logged_step, wait_until

SCHEDULES = {
    "constant": "{name: constant, warmup_steps: 30}",
    "step": "{name: step, step_size: 2, gamma: 0.5}",
    "multistep": "{name: multistep, milestones: [100, 200], interval: step}",
    "exponential": "exponential",
    "cosine": "cosine",
    "onecycle": "onecycle",
    "plateau": "{name: plateau, patience: 0, threshold: 0.2, factor: 0.5}",
}
NOISY = [
    "model.dropout=0.2",
    "model.batch_norm=true",
    "model.hidden=[32]",
    "metrics=[accuracy,f1]",
    "trainer.ema_decay=0.9",
]
ENDLESS = ["conf=digits_mlp", "trainer.epochs=100000", "run_id=a"]


def kill_repeatedly(project, schedule, kills):
    settings = [
        *NOISY,
        f"scheduler={SCHEDULES[schedule]}",
        "trainer.log_every_steps=1",
        f"trainer.epochs={2 * kills + 10}",
    ]
    unbroken = mlrun.train("digits_mlp", settings)
    folder, rng = project / "runs/killed", random.Random(schedule)
    # Saving so often puts many of the kills inside a save.
    arguments = ["train", "conf=digits_mlp", *settings, "trainer.checkpoint_every_steps=4", "run_id=killed"]
    for target in sorted(rng.sample(range(unbroken.step - 400), kills)):
        process = launch(*arguments)
        wait_until(lambda: (folder / "run.json").exists() and read_run(folder).record.pid == process.pid)  # noqa: B023
        wait_until(lambda: logged_step(folder) >= target)  # noqa: B023
        time.sleep(rng.random() / 200)
        process.kill()
        process.communicate()
        assert read_run(folder).status == "lost"
    assert command("resume", "killed").returncode == 0
    assert_same_run(folder, unbroken.dir)


@pytest.mark.parametrize("schedule", ["multistep", "plateau"])
def test_sigkill_resumes_to_the_same_bytes(project, schedule):
    kill_repeatedly(project, schedule, kills=3)


@pytest.mark.long
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_twenty_sigkills_resume_to_the_same_bytes(project, schedule):
    kill_repeatedly(project, schedule, kills=20)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_saves_the_very_step_and_exits(project, number):
    process = launch("train", *ENDLESS, "trainer.log_every_steps=1", "--json")
    wait_until(lambda: logged_step(project / "runs/a") > 50)
    process.send_signal(number)
    output, messages = process.communicate()
    assert process.returncode == 128 + number
    assert json.loads(output)["status"] == read_run(project / "runs/a").status == "interrupted"
    assert json.loads(output)["step"] == logged_step(project / "runs/a")
    assert "mlrun resume runs/a" in messages


def test_a_live_run_cannot_be_resumed(project):
    process = launch("train", *ENDLESS, stderr=subprocess.DEVNULL)
    try:
        wait_until(lambda: logged_step(project / "runs/a") > 0)
        assert read_run(project / "runs/a").status == "running"
        with pytest.raises(mlrun.InputError, match=f"still running \\(process {process.pid}"):
            mlrun.resume("a")
    finally:
        process.kill()
        process.communicate()


@pytest.mark.long
def test_twenty_launches_at_once_give_twenty_intact_folders(project):
    processes = [launch("train", "conf=digits_mlp", "trainer.max_steps=3", "--json") for _ in range(20)]
    folders = {json.loads(process.communicate()[0])["dir"] for process in processes}
    assert len(folders) == len(list((project / "runs").iterdir())) == 20
    for folder in folders:
        assert_same_run(folder, min(folders))
        assert read_run(folder).status == "completed"


def test_a_closed_pipe_does_not_end_the_run(project):
    process = launch("train", "conf=digits_mlp", "trainer.epochs=3", "run_id=a")
    process.stderr.close()
    process.stdout.close()
    assert process.wait() == 0
    assert read_run(project / "runs/a").status == "completed"
