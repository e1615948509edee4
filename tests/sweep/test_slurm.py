"""On a real Slurm. Its node has 4 CPUs, and its arrays hold 8 jobs."""

import json
import os
import runpy
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import mlrun
from mlrun.launchers.submissions import read_submission
from mlrun.runs.run import read_run
from support import assert_same_run, command, history, logged_step

SCRIPT = runpy.run_path(str(Path(__file__).with_name("slurm_cluster.py")))
LONG = ["trainer.epochs=100", "engine.threads=1"]
ON_SLURM = ["conf=lab.yaml", "launcher=slurm"]


@pytest.fixture(scope="module", autouse=True)
def cluster():
    if missing := SCRIPT["missing"]():
        pytest.skip(f"{missing[0]} is missing; install slurmctld, slurmd, slurm-client and munge")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("SLURM_", "SBATCH_"))]:
            patch.delenv(name)
        with SCRIPT["cluster"]() as conf:
            patch.setenv("SLURM_CONF", str(conf))
            yield


def slurm(*arguments):
    return subprocess.run(arguments, capture_output=True, text=True, check=True).stdout


def until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)


def drained():
    until(lambda: not slurm("squeue", "--noheader"))


def job_of(folder):
    return read_submission(Path(folder)).job


def fields(job):
    return dict(word.partition("=")[::2] for word in slurm("scontrol", "show", "job", job).split())


def log_of(folder):
    return Path(read_submission(Path(folder)).log).read_text()


def preempt():
    """Takes the whole node with a job of a higher tier, whose id is returned."""
    urgent = slurm("sbatch", "--parsable", "-p", "urgent", "-c", "4", "-o", os.devnull, "--wrap", "sleep 600").strip()
    until(lambda: fields(urgent)["JobState"] == "RUNNING")
    return urgent


def test_an_array_of_eight_gives_what_train_gives(lab, ask):
    resources = ["launcher.partition=main", "launcher.timeout_min=7", "launcher.mem_gb=1", "launcher.max_parallel=3"]
    sweep = ask("sweep", *ON_SLURM, *resources, "optimizer.lr=0.01,0.1", "seed=range(4)")
    assert [trial["status"] for trial in sweep["trials"]] == ["completed"] * 8
    jobs = [job_of(trial["dir"]) for trial in sweep["trials"]]
    assert jobs == [f"{jobs[0].partition('_')[0]}_{index}" for index in range(8)]
    asked = fields(jobs[-1])
    assert (asked["TimeLimit"], asked["MinMemoryNode"], asked["ArrayTaskThrottle"]) == ("00:07:00", "1G", "3")
    alone = mlrun.train("lab.yaml", ["optimizer.lr=0.1", "seed=2", "engine.threads=1"])
    assert_same_run(sweep["trials"][6]["dir"], alone.dir)
    assert (sweep["best"]["overrides"], sweep["best"]["count"]) == ({"optimizer.lr": 0.1}, 4)


@pytest.mark.long
def test_small_trials_share_a_job_that_outlives_a_cancel_and_a_requeue(lab, ask):
    shipped = ["model.hidden=[8]", "trainer.batch_size=500", "trainer.epochs=1500", "engine.threads=1"]
    folder = Path(ask("sweep", *shipped, "seed=range(4)", "launcher=slurm", "--detach")["dir"])
    trials = [folder / f"t000{number}" for number in range(4)]
    (job,) = set(map(job_of, trials))
    until(lambda: logged_step(trials[3]) > 0)
    ask("cancel", trials[0])
    slurm("scancel", "--signal=USR2", job)
    drained()
    assert [read_run(each).status for each in trials] == ["interrupted", *["completed"] * 3]
    assert f"Requeueing job {job}" in log_of(trials[1]) and len(read_run(trials[1]).record.stack) == 4
    assert_same_run(trials[2], mlrun.train(trials[2] / "config.yaml").dir)


@pytest.mark.long
def test_a_detached_search_goes_on_alone_across_two_arrays(lab, ask):
    search = ["optimizer.lr=tag(log,interval(1e-4,0.3))", "sweep.trials=9", "sweep.pruner=halving", "trainer.epochs=4"]
    (lab / "hold").touch()
    folder = Path(ask("sweep", *ON_SLURM, *search, "launcher.max_parallel=2", "--detach")["dir"])
    first, last = (job_of(folder / name).partition("_")[0] for name in ("t0000", "t0008"))
    assert fields(last)["Dependency"].startswith(f"afterany:{first}")
    (lab / "hold").unlink()
    drained()
    assert read_run(folder).status == "completed"
    assert (folder / "best.yaml").exists()
    sweep = ask("show", folder)
    assert sweep["counts"].keys() == {"completed", "pruned"}
    assert len({trial["overrides"]["optimizer.lr"] for trial in sweep["trials"]}) == 9


# It saves after each epoch. t0001 is hopeless and slow, and t0002 waits in its third epoch until it is resumed.
SCRIPT_THAT_RESUMES = """
import pathlib, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: time.sleep(3) or sys.exit(0))
rate, seed, out = float(sys.argv[1]), int(sys.argv[2]), pathlib.Path(sys.argv[3])
resumes = sys.argv[4:] == ["--resume"]
rate += {"t0000": 2, "t0001": 5}.get(out.name, 0)
for epoch in range(len((out / "epochs").read_text()) + 1 if resumes else 1, 5):
    print(f"epoch {epoch} val_loss: {rate + 1 / epoch + seed / 1e6}")
    if (out.name, epoch, resumes) == ("t0002", 3, False) or out.name == "t0001":
        time.sleep(600)
    with (out / "epochs").open("a") as file:
        file.write(str(epoch))
"""


@pytest.mark.long
def test_a_detached_pruned_search_of_a_script_is_requeued_resumed_and_confirmed(project, ask):
    (project / "train.py").write_text(SCRIPT_THAT_RESUMES)
    run = f"{sys.executable} train.py {{rate}} {{seed}} {{run_dir}}"
    search = [
        "rate=interval(0,1)",
        "sweep.trials=3",
        "sweep.pruner=median",
        "sweep.startup_trials=1",
        "sweep.confirm=1",
    ]
    slurm_keys = ["launcher=slurm", "launcher.max_parallel=1"]
    started = command(
        "sweep", "run_id=s", *search, *slurm_keys, f"command.resume={run} --resume", "--detach", "--", run
    )
    assert started.returncode == 0, started.stderr
    until(lambda: logged_step("runs/s/t0002") == 3)
    (project / "train.py").write_text(SCRIPT_THAT_RESUMES.replace("rate + ", "100 + "))
    slurm("scancel", "--signal=USR2", job_of("runs/s/t0002"))
    until(lambda: ask("show", "s")["status"] not in ("queued", "running"))
    drained()
    sweep = ask("show", "s")
    assert [each["status"] for each in sweep["trials"]] == ["completed", "pruned", *["completed"] * 3]
    assert "Requeueing job" in log_of("runs/s/t0002")
    assert Path("runs/s/t0002/epochs").read_text() == "1234"
    rates = [each["overrides"]["rate"] for each in sweep["trials"]]
    assert [each["loss"] for each in history("runs/s/t0002")] == [rates[2] + 1 / epoch for epoch in (1, 2, 3, 4)]
    assert (rates[3:], sweep["best"]["mean"]) == ([rates[2], rates[0]], min(rates[3:]) + 1 / 4 + 1e-3)
    assert read_run(Path("runs/s")).record.winner == sweep["best"]["id"]


def test_each_way_of_being_requeued_ends_in_the_bytes_of_an_unbroken_run(lab, ask):
    unbroken = mlrun.train("lab.yaml", LONG)
    (lab / "hold").touch()
    sweep = ask("sweep", *ON_SLURM, *LONG, "vars.label=USR1,USR2,TERM,requeue", "--detach")
    folders = {trial["overrides"]["vars.label"]: trial["dir"] for trial in sweep["trials"]}
    for way, folder in folders.items():
        until(lambda folder=folder: logged_step(folder) > 0)
        slurm(*(["scontrol", "requeue"] if way == "requeue" else ["scancel", f"--signal={way}"]), job_of(folder))
    until(lambda: all("Saved at step" in log_of(folder) for folder in folders.values()))
    (lab / "hold").unlink()
    assert ask("resume", sweep["dir"])["counts"] == {"completed": 4}  # which only waits
    for way, folder in folders.items():
        assert_same_run(folder, unbroken.dir)
        log = log_of(folder)
        assert (log.count("Saved at step"), log.count("Requeueing")) == (1, way != "requeue"), log
        assert "from step" in log
        assert fields(job_of(folder))["Restarts"] == "1"
    assert len(list(Path(sweep["dir"]).glob("t*"))) == 4


@pytest.mark.long
def test_the_time_limit_requeues(lab, background):
    unbroken = mlrun.train("lab.yaml", LONG)
    (lab / "hold").touch()
    waiter = background("train", *ON_SLURM, *LONG, "launcher.timeout_min=1", "run_id=a")
    until(lambda: logged_step("runs/a") > 0 and "Requeueing" in log_of("runs/a"))
    (lab / "hold").unlink()
    assert waiter.wait(300) == 0
    assert_same_run("runs/a", unbroken.dir)


@pytest.mark.long
@pytest.mark.parametrize("partition", ["main", "graceful"])
def test_a_preempted_sweep_says_so_and_ends_in_the_bytes_of_unbroken_runs(lab, background, partition):
    unbroken = mlrun.train("lab.yaml", [*LONG, "seed=1"])
    (lab / "hold").touch()
    placed = [f"launcher.partition={partition}", "launcher.cpus=2", "run_id=s"]
    waiter = background("sweep", *ON_SLURM, *LONG, "seed=0,1", *placed)
    trials = ["runs/s/t0000", "runs/s/t0001"]
    until(lambda: all(logged_step(trial) > 0 for trial in trials))
    urgent = preempt()
    steps = [logged_step(trial) for trial in trials]
    said = [f"t000{n} is back in the queue, and will go on from step {step}." for n, step in enumerate(steps)]
    until(lambda: all(line in (lab / "stderr-0.txt").read_text() for line in said))
    (lab / "hold").unlink()
    slurm("scancel", urgent)
    assert waiter.wait(300) == 0
    assert_same_run(trials[1], unbroken.dir)
    for trial, step in zip(trials, steps, strict=True):
        assert f"from step {step}" in log_of(trial)
        assert fields(job_of(trial))["Restarts"] == "1"


CRAWLING = """
import os, time
from habits import Module, DataLoader, rows

class Crawling(Module):
    def train_dataloader(self):
        return DataLoader(rows(200, 0), 8, shuffle=True, num_workers=2)

    def on_train_batch_start(self, batch, batch_idx):
        time.sleep(0.5 * os.path.exists("hold"))
"""


@pytest.mark.long
def test_a_preempted_lightning_module_with_loader_workers_saves_and_resumes_exactly(lab, background):
    shutil.copy(Path(__file__).parents[1] / "engines/torch/user_code/habits.py", lab)
    (lab / "crawling.py").write_text(CRAWLING)
    (lab / "c.yaml").write_text("model: {_target_: crawling.Crawling}\ntrainer: {epochs: 20, log_every_steps: 1}")
    unbroken = mlrun.train("c.yaml", ["engine.threads=1"])
    (lab / "hold").touch()
    waiter = background("train", "conf=c.yaml", "launcher=slurm", "run_id=a")
    until(lambda: logged_step("runs/a") > 2)
    urgent = preempt()
    (lab / "hold").unlink()
    slurm("scancel", urgent)
    assert waiter.wait(300) == 0
    log = log_of("runs/a")
    assert "DUE TO PREEMPTION" in log and "Saved at step" in log and "Error" not in log, log
    assert_same_run("runs/a", unbroken.dir)


def test_the_shells_slurm_variables_are_only_defaults(lab, background, monkeypatch):
    variables = {"PARTITION": "urgent", "TIMELIMIT": "3", "NO_REQUEUE": "1", "EXPORT": "NONE"}
    with monkeypatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(f"SBATCH_{name}", value)
        patch.setenv("SQUEUE_PARTITION", "urgent")
        held = ["launcher.partition=main", "launcher.sbatch.hold=true", "launcher.setup=env > seen"]
        waiter = background("train", *ON_SLURM, *held, "run_id=a")
    until(lambda: "Slurm's reason: JobHeld" in (lab / "stderr-0.txt").read_text() or waiter.poll() is not None)
    asked = fields(job_of("runs/a"))
    assert (asked["Partition"], asked["TimeLimit"], asked["Requeue"]) == ("main", "01:00:00", "1")
    slurm("scontrol", "release", job_of("runs/a"))
    assert waiter.wait(300) == 0
    assert "SLURM_EXPORT_ENV=NONE" in (lab / "seen").read_text()


def test_cancel_saves_what_runs_and_resume_finishes_all(lab, ask):
    unbroken = mlrun.train("lab.yaml", LONG)
    (lab / "hold").touch()
    folder = Path(ask("sweep", *ON_SLURM, *LONG, "seed=0,1", "launcher.max_parallel=1", "--detach")["dir"])
    until(lambda: logged_step(folder / "t0000") > 0)
    assert [trial["status"] for trial in ask("ls", folder)] == ["running", "queued"]
    assert "still has jobs" in ask("resume", folder, "launcher=local", status=2)["error"]
    stopped = ask("cancel", folder)
    assert stopped["counts"] == {"interrupted": 2}
    assert stopped["trials"][0]["step"] == logged_step(folder / "t0000") > 0
    assert not slurm("squeue", "--noheader")
    (lab / "hold").unlink()
    assert ask("resume", folder, "launcher.max_parallel=2")["counts"] == {"completed": 2}
    assert_same_run(folder / "t0000", unbroken.dir)


@pytest.mark.long
def test_a_killed_job_is_lost_and_one_that_scancel_ends_is_saved(lab, ask, background):
    unbroken = mlrun.train("lab.yaml", LONG)
    (lab / "hold").touch()
    killed, cancelled = (background("train", *ON_SLURM, *LONG, f"run_id={name}", "--json") for name in "ab")
    until(lambda: logged_step("runs/a") > 3 and logged_step("runs/b") > 0)
    os.kill(read_run(Path("runs/a")).record.pid, signal.SIGKILL)
    slurm("scancel", job_of("runs/b"))
    lost = json.loads(killed.stdout.read())
    assert (killed.wait(), lost["status"]) == (1, "lost")
    assert f"Job {job_of('runs/a')} ended without saving" in lost["error"]
    assert (json.loads(cancelled.stdout.read())["status"], cancelled.wait()) == ("interrupted", 143)
    assert fields(job_of("runs/b"))["Restarts"] == "0"
    (lab / "hold").unlink()
    assert ask("resume", "a")["status"] == ask("resume", "b", "launcher=local")["status"] == "completed"
    assert_same_run("runs/a", unbroken.dir)
    assert_same_run("runs/b", unbroken.dir)


def test_jobs_run_the_code_and_config_as_submitted(lab, ask):
    (lab / "data.npz").write_bytes(b"never copied")
    held = [*ON_SLURM, "launcher.sbatch.hold=true", "--detach"]
    run, sweep = ask("train", *held), ask("sweep", *held, "seed=0,1")
    assert [entry["status"] for entry in ask("ls")] == ["queued", "queued"]
    assert "in the queue" in ask("resume", run["id"], "launcher=local", status=2)["error"]
    (lab / "probes.py").write_text((lab / "probes.py").read_text().replace("BONUS = 0.0", "BONUS = 1.0"))
    (lab / "lab.yaml").write_text("not: [even YAML")
    for folder in (run["dir"], sweep["trials"][0]["dir"]):
        slurm("scontrol", "release", job_of(folder).partition("_")[0])
    drained()
    for each in (ask("show", run["id"]), *ask("show", sweep["id"])["trials"]):
        assert (each["status"], each["metrics"]["val/probe"]) == ("completed", 0.0)
    assert sorted(os.listdir(Path(sweep["dir"], "code"))) == ["lab.yaml", "probes.py"]


def test_values_reach_the_job_as_text_and_setup_as_shell(lab, ask):
    text = """it's "$(touch ran)" `touch ran`; touch ran # é"""
    runs = lab / "r $(touch ran); it's é"
    launcher = {"name": "slurm", "sbatch": {"comment": text}, "setup": ["echo $((6 * 7)) > answer"]}
    with (lab / "lab.yaml").open("a") as file:
        file.write(f"launcher: {json.dumps(launcher)}\ntags: {json.dumps([text])}\nruns_dir: {json.dumps(str(runs))}")
    run = ask("train", "conf=lab.yaml", env={**os.environ, "RANK": "1", "WORLD_SIZE": "2"})  # as within another job
    assert (run["status"], Path(run["dir"]).parent) == ("completed", runs)
    assert f"Comment={text}" in slurm("scontrol", "show", "job", job_of(run["dir"]))
    assert (lab / "answer").read_text() == "42\n"
    assert not list(lab.rglob("ran"))


@pytest.mark.parametrize("arguments", ["train", "sweep seed=0,1"])
def test_a_rejected_submission_gives_sbatchs_reason_and_leaves_no_run(lab, ask, arguments):
    done = command(*arguments.split(), *ON_SLURM, "launcher.partition=nowhere")
    assert done.returncode == 2
    assert done.stderr.startswith("Error: Slurm refused the job: invalid partition specified: nowhere")
    assert ask("ls") == []


@pytest.mark.long
def test_a_job_that_cannot_start_python_is_lost_with_the_end_of_its_log(lab, ask):
    run = ask("train", *ON_SLURM, "launcher.setup=echo no such module; exit 3", status=1)
    assert (run["status"], run["error"].rpartition(": ")[2]) == ("lost", "no such module")
    assert ask("resume", run["id"], "launcher.setup=[]")["status"] == "completed"


@pytest.mark.long
def test_a_trial_on_two_ranks_has_one_writer_and_requeues_exactly(lab, ask):
    ranks = ["trainer.epochs=40", "engine=torch", "engine.devices=2", "engine.accelerator=cpu", "engine.threads=1"]
    (lab / "hold-a").touch()
    sweep = ask("sweep", *ON_SLURM, *ranks, "vars.label=a,b", "--detach")
    requeued, unbroken = (trial["dir"] for trial in sweep["trials"])
    until(lambda: logged_step(requeued) > 0)
    assert fields(job_of(requeued))["NumTasks"] == "2"
    slurm("scancel", "--signal=USR2", job_of(requeued))
    until(lambda: "Requeueing" in log_of(requeued))
    (lab / "hold-a").unlink()
    assert ask("resume", sweep["id"])["counts"] == {"completed": 2}
    assert len(list(lab.rglob("metrics.jsonl"))) == 2
    assert "2 processes" in log_of(unbroken)
    assert [record["step"] for record in history(unbroken, "val")] == list(range(3, 121, 3))
    assert_same_run(requeued, unbroken)
    assert fields(job_of(requeued))["Restarts"] == "1"


# MaxSubmitJobs needs Slurm's accounting database, so this sbatch keeps the limit itself, in Slurm's words.
LIMITED_SBATCH = """
last=$(sed -n 's/^#SBATCH --array=0-\\([0-9]*\\).*/\\1/p' "$1")
if [ $(($(squeue --noheader --array | wc -l) + ${last:-0} + 1)) -gt "$(cat limit)" ]; then
    echo "sbatch: error: QOSMaxSubmitJobPerUserLimit" >&2
    echo "sbatch: error: Batch job submission failed: Job violates accounting/QOS policy" >&2
    exit 1
fi
"""


@pytest.fixture
def wrap(lab, monkeypatch):
    """Puts shell lines before one of Slurm's commands."""
    drained()  # an earlier test's job would count against a limit
    (lab / "bin").mkdir()

    def wrapped(program, lines):
        (lab / "bin" / program).write_text(f'#!/bin/sh\n{lines}\nexec {shutil.which(program)} "$@"\n')
        (lab / "bin" / program).chmod(0o755)
        monkeypatch.setenv("PATH", f"{lab / 'bin'}{os.pathsep}{os.environ['PATH']}")

    return wrapped


@pytest.mark.long
def test_a_detached_sweep_above_the_limit_on_submitted_jobs_runs_to_its_end(lab, ask, wrap):
    wrap("sbatch", LIMITED_SBATCH)
    (lab / "limit").write_text("0")
    assert "QOSMaxSubmitJobPerUserLimit" in ask("sweep", *ON_SLURM, "seed=0,1", status=2)["error"]
    (lab / "limit").write_text("2")
    cases = "sweep.cases=[{vars.fate: raise}, {seed: 1}, {seed: 2}, {seed: 3}]"
    folder = Path(ask("sweep", *ON_SLURM, cases, "--detach")["dir"])
    drained()
    assert [trial["status"] for trial in ask("ls", folder)] == ["failed"] + ["completed"] * 3
    assert len({job_of(trial) for trial in folder.glob("t0*")}) == 2
    assert (folder / "best.yaml").exists()
    assert_same_run(folder / "t0003", mlrun.train("lab.yaml", ["seed=3", "engine.threads=1"]).dir)


@pytest.mark.long
def test_trials_without_a_job_are_cancelled_and_where_no_job_may_requeue_are_submitted_in_parts(lab, ask, wrap):
    wrap("sbatch", LIMITED_SBATCH)
    wrap("scontrol", '[ "$1" = requeue ] && exit 1')
    (lab / "limit").write_text("1")
    held = ask("sweep", *ON_SLURM, "seed=0,1,2", "launcher.sbatch.hold=true", "--detach")
    assert (held["status"], held["counts"]) == ("queued", {"queued": 3})
    slurm("scancel", job_of(held["trials"][0]["dir"]))
    drained()
    assert ask("show", "latest")["status"] == "interrupted"
    assert ask("cancel", "latest")["counts"] == {"lost": 1, "interrupted": 2}
    assert ask("resume", "latest", "launcher.sbatch.hold=false")["counts"] == {"completed": 3}


def test_jobs_submitted_while_the_controller_was_slow_are_seen_again(lab, ask, wrap):
    wrap("scontrol", '[ "$2" = config ] && [ -e busy ] && exit 1')
    (lab / "busy").touch()
    sweep = ask("sweep", *ON_SLURM, "seed=0,1", "launcher.sbatch.hold=true", "--detach")
    (lab / "busy").unlink()
    slurm("scancel", job_of(sweep["trials"][0]["dir"]))
    assert [trial["status"] for trial in ask("ls", "latest")] == ["lost", "queued"]
    assert ask("cancel", "latest")["counts"] == {"lost": 1, "interrupted": 1}
    assert not slurm("squeue", "--noheader")
