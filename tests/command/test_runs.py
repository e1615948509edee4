"""One run of a script: its metrics, its files, its processes, and its resume."""

import json
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

import mlrun
from mlrun.config.schema import load_config
from support import history, launch, logged_step, wait_until

OUT = ["--out", "{run_dir}"]
# It and its child ignore TERM if they are asked to, and else note it.
FAMILY = """
import os, signal, sys, time
def note(number, frame):
    open(f"signalled-{os.getpid()}", "w").write(str(number))
    sys.exit(0)
for number in (signal.SIGTERM, signal.SIGINT):
    signal.signal(number, signal.SIG_IGN if "stubborn" in sys.argv else note)
os.fork()
open(f"pid-{os.getpid()}", "w").close()
time.sleep(600)
"""


def resumable(train_py):
    return f"command.resume={' '.join(train_py)} --resume --out {{run_dir}} --epochs {{epochs}}"


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_run_has_its_metrics_output_code_and_status(project, script, ask, cli):
    words = script("for e, v in enumerate([5, 2, 3], 1): print(f'epoch {e} val_loss {v}.0\\nval_acc: 0.{e}')")
    (project / "helper.py").write_text("")
    run = ask("train", "trackers=tensorboard", "--", *words)
    folder = Path(run["dir"])
    assert (run["status"], run["step"], run["metrics"]) == ("completed", 3, {"val/loss": 3, "val/acc": 0.3})
    assert run["best"] == {"step": 2, "metrics": {"val/loss": 2, "val/acc": 0.2}}
    assert (folder / "output.log").read_text().startswith("epoch 1 val_loss 5.0\nval_acc: 0.1\n")
    assert sorted(path.name for path in (folder / "code").iterdir()) == ["helper.py", "script.py"]
    assert list(folder.glob("tensorboard/events.*"))
    assert ask("show", folder)["exit_status"] == 0
    assert "completed at step 3" in cli("show").stdout


def test_a_failure_has_its_status_and_last_lines(script, ask):
    run = ask("train", "--", *script("print('loss: 1.5')\nraise ValueError('no such file')"), status=1)
    assert run["error"].startswith("The command exited with status 1.")
    assert run["error"].endswith("ValueError: no such file")
    assert (run["metrics"], ask("show", run["dir"])["exit_status"]) == ({"train/loss": 1.5}, 1)


@pytest.mark.parametrize(
    ("printed", "note"),
    [
        ("epoch 1 val_loss 3.\nepoch 2 val_loss 2.\nepoch 1 val_loss 1.", "more than once for a step"),
        ("100%|##| 2/2 [00:01<00:00, 5.0it/s, val_loss=0.5]", "progress bars are not read"),
        ("100%|##| 2/2 [00:01<00:00, 5.0it/s, loss=0.5]\nepoch 1 val_loss 3.\nepoch 2 val_loss 2.", None),
    ],
)
def test_scores_that_may_mislead_or_are_passed_over_get_a_note(ask, printed, note):
    notes = ask("train", "--", "echo", printed).get("notes", [])
    assert note in notes[-1] if note else not notes


def test_each_metric_comes_from_its_best_source(script, ask):
    words = script("""
import csv, os, sys, mlrun
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
os.chdir(sys.argv[1])
os.mkdir("validation")
events = RecordWriter(open("validation/events.out.tfevents.1", "wb"))
rows = []
for step in (10, 20):
    print(f"epoch {step // 10} val_loss 0.3 val_acc 0.9 val_f1 0.9 loss 7.0")
    mlrun.log(step=step, val_loss=1 / step)
    event = Event(step=step)
    event.summary.value.add(tag="f1", simple_value=step / 32)
    events.write(event.SerializeToString())
    rows.append({"step": step, "val/acc": step / 100, **({"new": 1} if rows else {})})
    with open("metrics.csv", "w") as file:
        writer = csv.DictWriter(file, sorted(rows[-1]))
        writer.writeheader()
        writer.writerows(rows)
events.flush()
""")
    records = history(ask("train", "--", *words, "{run_dir}")["dir"], "val")
    curves = {name: [(each["step"], each[name]) for each in records if name in each] for name in ("loss", "acc", "f1")}
    assert curves == {"loss": [(10, 0.1), (20, 0.05)], "acc": [(10, 0.1), (20, 0.2)], "f1": [(10, 0.3125), (20, 0.625)]}


def test_log_does_nothing_outside_a_run(project):
    mlrun.log(step=1, val_loss=object())
    assert list(project.iterdir()) == []


def test_outputs_are_kept_and_the_runs_own_files_survive_the_scripts(project, script, ask):
    (project / "old.pt").write_text("stale")
    os.utime(project / "old.pt", (0, 0))
    words = script("""
import sys
print("val_loss: 0.5")
open("model.pt", "w").write("weights")
open(sys.argv[1] + "/config.yaml", "w").write("theirs: 1")
open(sys.argv[1] + "/metrics.jsonl", "a").write('{"theirs": 1}\\n')
""")
    folder = Path(ask("train", "command.outputs=*.pt", "--", *words, "{run_dir}")["dir"])
    assert [path.name for path in folder.glob("*.pt")] == ["model.pt"]
    assert (folder / "script-config.yaml").read_text() == "theirs: 1"
    assert (folder / "script-metrics.jsonl").read_text() == '{"theirs": 1}\n'
    assert history(folder) == [{"step": 1, "epoch": 0, "split": "val", "loss": 0.5}]
    assert ask("resume", folder)["status"] == "completed"


def test_patience_stops_a_program_that_would_buffer_its_output(ask):
    program = 'BEGIN { for (e = 1; e <= 3; e++) print "epoch", e, "val_loss:", e; while (1) {} }'
    run = ask("train", "trainer.early_stop_patience=2", "--", "awk", program)
    assert (run["status"], run["step"], run["best"]["step"]) == ("completed", 3, 1)


@pytest.mark.parametrize(
    ("number", "stubborn", "passed_on"),
    [(signal.SIGKILL, True, None), (signal.SIGINT, False, signal.SIGINT), (signal.SIGTERM, True, None)],
)
def test_no_process_of_a_script_outlives_a_signal(project, script, ask, number, stubborn, passed_on):
    words = ["command.grace_s=0.5", "--", *script(FAMILY), "stubborn"] if stubborn else ["--", *script(FAMILY)]
    if number == signal.SIGKILL:
        words[2:2] = ["timeout", "600"]  # which leaves the process group
    with launch("train", "run_id=r", *words) as process:
        wait_until(lambda: len(list(project.glob("pid-*"))) == 2)
        process.send_signal(number)
    pids = [int(path.name[4:]) for path in project.glob("pid-*")]
    wait_until(lambda: not any(map(is_alive, pids)))
    assert [int(path.read_text()) for path in project.glob("signalled-*")] == ([passed_on] * 2 if passed_on else [])
    assert ask("show", "r")["status"] == ("lost" if number == signal.SIGKILL else "interrupted")


@pytest.mark.skipif(sys.platform != "linux", reason="only /proc shows a process that has left its group")
@pytest.mark.parametrize(
    ("number", "stubborn"), [(signal.SIGKILL, True), (signal.SIGTERM, True), (signal.SIGTERM, False)]
)
def test_a_child_in_a_session_of_its_own_is_stopped_too(project, script, number, stubborn):
    words = script(FAMILY.replace("os.fork()", "os.fork() or os.setsid()"))
    settings = ["command.grace_s=0.2", "--", *words, "stubborn"] if stubborn else ["--", *words]
    with launch("train", *settings) as process:
        wait_until(lambda: len(list(project.glob("pid-*"))) == 2)
        process.send_signal(number)
    pids = [int(path.name[4:]) for path in project.glob("pid-*")]
    wait_until(lambda: not any(map(is_alive, pids)))
    assert len(list(project.glob("signalled-*"))) == (0 if stubborn else 2)


@pytest.mark.skipif(sys.platform != "linux", reason="only /proc shows a process that has left its group")
@pytest.mark.parametrize(("status", "pipes"), [(0, "closed"), (0, "open"), (1, "closed")])
def test_a_daemon_outlives_only_a_script_that_ends_well(project, script, ask, monkeypatch, status, pipes):
    monkeypatch.setattr("mlrun.tasks.command.process._LINGERING_SECONDS", 0)
    streams = "close_fds=False" if pipes == "open" else "stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL"
    text = f"import subprocess\nprint(subprocess.Popen(['sleep', '600'], start_new_session=True, {streams}).pid)"
    run = ask("train", "command.grace_s=600", "--", *script(f"{text}\nexit({status})"), status=status)
    pid = int(Path(run["dir"], "output.log").read_text().split()[-1])
    if status:
        wait_until(lambda: not is_alive(pid))
    else:
        assert is_alive(pid)
        os.kill(pid, signal.SIGKILL)


@pytest.mark.parametrize("continues", [True, False])
def test_a_killed_run_goes_on_or_starts_again_with_its_own_code(project, train_py, ask, continues):
    (project / "hold").touch()
    settings = ["run_id=r", "epochs=4", *[resumable(train_py)] * continues]
    with launch("train", *settings, "--", *train_py, *OUT, "--epochs", "{epochs}") as process:
        wait_until(lambda: logged_step("runs/r") == 3)
        started = [each.pid for each in psutil.Process(process.pid).children()]
        process.kill()
    wait_until(lambda: not any(map(is_alive, started)))
    (project / "hold").unlink()
    (project / "train.py").write_text("raise SystemExit('edited')")
    settings = Path("runs/r/config.yaml").read_text()
    run = ask("resume", "r")
    assert load_config("runs/r")[0].to_yaml() == Path("runs/r/config.yaml").read_text() == settings
    assert Path("runs/r/epochs").read_text() == ("1 2 3 4 " if continues else "1 2 1 2 3 4 ")
    assert [(each["step"], each["loss"]) for each in history("runs/r", "val")] == [(e, 1 / e) for e in (1, 2, 3, 4)]
    assert "train.py has changed" in run["notes"][0]
    if continues:
        assert ask("resume", "r", "epochs=6")["best"]["step"] == 6
        assert ask("resume", "r", "epochs=7", "--current-code", status=1)["error"].count("edited") == 1
    else:
        assert "would drop its results" in ask("resume", "r", "epochs=6", status=2)["error"]


def test_an_edited_script_runs_from_its_copy_and_still_finds_what_lies_around_it(project, script, ask, monkeypatch):
    text = "import os, part\nopen('made', 'w').write(open('../data').read() + part.X)\nassert os.path.exists('ready')"
    script(text, "lab/main.py")
    script("X = 'old'", "lab/part.py")
    (project / "data").write_text("rows ")
    monkeypatch.chdir("lab")
    ask("train", "run_id=r", "--", sys.executable, project / "lab/main.py", status=1)
    Path("made").unlink()
    Path("ready").touch()
    script("X = 'newer'", "lab/part.py")
    ask("resume", "r")
    assert Path("made").read_text() == "rows old"
    assert not Path("runs/r/.mirror").exists()


def test_a_resume_with_nothing_saved_starts_again(project, train_py, script, ask):
    words = script("import os; assert os.path.exists('ready'); print('loss: 1')")
    ask("train", "run_id=r", "epochs=1", resumable(train_py), "--", *words, status=1)
    (project / "ready").touch()
    assert ask("resume", "r")["metrics"] == {"train/loss": 1}
    assert json.loads(Path("runs/r/run.json").read_text())["command"].endswith("script.py")
