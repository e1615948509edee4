import contextlib
import json
import os
import random
import signal
import socket
from pathlib import Path

import numpy as np
import pytest
import torch.distributed as dist

import mlrun
from engines.torch.runs import assert_close_runs, line_of, start, stopped_at
from mlrun.runs.run import read_run
from support import assert_same_run, history, launch, logged_step, saved, wait_until

pytestmark = pytest.mark.usefixtures("user")

# 67 rows end on a batch of 3, which leaves rank 1 nothing; and 5 validation rows do not divide either.
SAME_PARTS = ["dtype=float64", "trainer.microbatch_size=4", "trainer.ema_decay=0.9", "scheduler=plateau"]
LOOPBACK = ("0100007F", "00000000000000000000000001000000")


def children(pid):
    return [int(each) for path in Path(f"/proc/{pid}/task").glob("*/children") for each in path.read_text().split()]


def is_alive(pid):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return False


def listening(pids):
    """The addresses on which these processes listen."""
    sockets = set()
    for path in (path for pid in pids for path in Path(f"/proc/{pid}/fd").iterdir()):
        with contextlib.suppress(OSError):
            sockets.add(os.readlink(path))
    rows = [line.split() for table in Path("/proc/net").glob("tcp*") for line in table.read_text().splitlines()[1:]]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


@contextlib.contextmanager
def launched(*arguments, **options):
    process = launch(*arguments, **options)
    try:
        yield process
    finally:
        process.kill()
        process.communicate()


def wait_for_step(step, process, folder="runs/r"):
    wait_until(lambda: logged_step(folder) >= step or process.poll() is not None, 400)
    assert process.poll() is None, process.communicate()[1]


@pytest.mark.parametrize("tier", ["portable", "torch"])
def test_two_ranks_match_one_process(user, tier):
    together = mlrun.train(f"{tier}.yaml", [*SAME_PARTS, "engine.devices=2", "data.num_workers=1"])
    assert_close_runs(together, mlrun.train(f"{tier}.yaml", SAME_PARTS))
    assert len(list((user / "runs").iterdir())) == 2 and not dist.is_initialized()


@pytest.mark.long
def test_what_callbacks_log_covers_every_batch_and_rank():
    overrides = [*SAME_PARTS, "engine.callbacks=[{_target_:nets.Pooling}]"]
    alone = mlrun.train("torch.yaml", overrides)
    assert alone.metrics["train/before_epoch"] == pytest.approx(np.average(range(10, 15), weights=[16] * 4 + [3]))
    assert alone.metrics["val/mean"] == pytest.approx(alone.metrics["val/loss"], rel=1e-12)
    counts = [alone.metrics[f"val/{name}"] for name in ("largest", "total", "synced", "gathered", "reduced")]
    assert counts == [4, 5, 5, 5, 5]
    assert_close_runs(mlrun.train("torch.yaml", [*overrides, "engine.devices=2"]), alone)


@pytest.mark.long
def test_a_callback_that_would_wait_for_ever_is_stopped():
    with pytest.raises(mlrun.RunError, match="move the call to on_validation_epoch_end"):
        mlrun.train("torch.yaml", [*SAME_PARTS, "engine.devices=2", "engine.callbacks=[{_target_:nets.Waiting}]"])


def under_srun(rank, port):
    slurm = {"PROCID": rank, "LOCALID": 0, "STEP_NUM_TASKS": 2, "STEP_NUM_NODES": 2}
    master = {"MASTER_ADDR": "localhost.localdomain", "MASTER_PORT": str(port)}
    return {f"SLURM_{name}": str(value) for name, value in slurm.items()} | master


def under_torchrun(rank, port):
    given = {"RANK": rank, "WORLD_SIZE": 2, "LOCAL_RANK": 0, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
    return {name: str(value) for name, value in given.items()} | {"TORCHELASTIC_USE_AGENT_STORE": "True"}


@pytest.mark.long
@pytest.mark.parametrize("variables", [under_srun, under_torchrun])
def test_two_nodes_match_one_process(user, variables):
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    (user / "slow").touch()
    with contextlib.ExitStack() as stack:
        if variables is under_torchrun:  # whose agent hosts the store
            store = dist.TCPStore(
                "127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
            )
            stack.callback(store.num_keys)
        listener.close()
        arguments = ["train", "conf=torch.yaml", *SAME_PARTS, "engine.num_nodes=2", "--json"]
        nodes = [stack.enter_context(launched(*arguments, env=os.environ | variables(rank, port))) for rank in (0, 1)]
        seen = set()
        while nodes[0].poll() is None and not any(logged_step(each) > 5 for each in user.glob("runs/*")):
            with contextlib.suppress(OSError):
                seen |= listening([nodes[0].pid, nodes[1].pid])
            with contextlib.suppress(Exception):
                nodes[0].wait(0.05)
        outputs = [node.communicate(timeout=400) for node in nodes]
    assert [node.returncode for node in nodes] == [0, 0], outputs
    assert seen and seen <= set(LOOPBACK)
    (folder,) = (user / "runs").iterdir()
    assert json.loads(outputs[0][0])["id"] == folder.name
    (user / "slow").unlink()
    assert_close_runs(read_run(folder), mlrun.train("torch.yaml", SAME_PARTS))


@pytest.mark.long
@pytest.mark.parametrize(("how", "rank"), [("raises", 1), ("raises", 0), ("SIGKILL", 1)])
def test_launched_ranks_stop_by_themselves_when_one_fails(user, how, rank):
    (user / "armed").touch()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    faults = ["model._target_=nets.Failing", f"model.how={how}", f"model.rank={rank}"]
    arguments = ["train", "conf=torch.yaml", *faults, "engine.num_nodes=2", "run_id=r"]
    with contextlib.ExitStack() as stack:
        # No agent is there to stop the others, as under srun.
        given = [os.environ | under_torchrun(each, port) | {"TORCHELASTIC_USE_AGENT_STORE": ""} for each in (0, 1)]
        nodes = [stack.enter_context(launched(*arguments, env=each)) for each in given]
        outputs = [node.communicate(timeout=400) for node in nodes]
    run = read_run(user / "runs/r")
    assert (run.status, run.step, nodes[0].returncode) == ("failed", 5, 1), outputs
    assert ("planted" if how == "raises" else "Another rank has died") in run.error
    assert ("Rank 1 failed" in run.error) == ((how, rank) == ("raises", 1))


LAYOUTS = {"alone": [], "workers": ["data.num_workers=2"], "ranks": ["engine.devices=2"]}
# Only from three ranks on does the order of a sum over them change its rounding.
LAYOUTS["3 ranks"] = ["engine.devices=3", "trainer.microbatch_size=4"]
QUICK = [("portable", "alone"), ("torch", "workers")]
KILLS = [(*each, 1) for each in QUICK] + [
    pytest.param(tier, layout, 4, marks=pytest.mark.long) for tier in ("portable", "torch") for layout in LAYOUTS
]


@pytest.mark.parametrize(("tier", "layout", "kills"), KILLS)
def test_sigkill_at_any_moment_resumes_to_the_same_bytes(user, tier, layout, kills):
    overrides = [*LAYOUTS[layout], "trainer.epochs=12", "trainer.checkpoint_every_steps=1"]
    whole = mlrun.train(f"{tier}.yaml", overrides)
    (user / "slow").touch()
    for step in sorted(random.Random(tier + layout).sample(range(2, 45, 6), kills)):
        with launched("train", f"conf={tier}.yaml", *overrides, "run_id=r") as process:
            wait_for_step(max(step, logged_step("runs/r") + 1), process)
            family = children(process.pid)
            assert len(family) == {"alone": 0, "workers": 2, "ranks": 1, "3 ranks": 2}[layout]
            assert listening([process.pid, *family]) <= set(LOOPBACK)
        wait_until(lambda family=family: not any(map(is_alive, family)))
        assert read_run(user / "runs/r").status == "lost"
    (user / "slow").unlink()
    assert_same_run(mlrun.train(f"{tier}.yaml", [*overrides, "run_id=r"]).dir, whole.dir)


@pytest.mark.parametrize(
    "how", ["raises", pytest.param("SIGKILL", marks=pytest.mark.long), pytest.param("SIGTERM", marks=pytest.mark.long)]
)
def test_when_a_rank_fails_all_stop_and_the_run_resumes(user, how):
    (user / "armed").touch()
    common = [
        "model._target_=nets.Failing",
        f"model.how={how}",
        "model.rank=1",
        *SAME_PARTS,
        "trainer.microbatch_size=8",
    ]
    run = start("torch.yaml", [*common, "engine.devices=2"])
    if how == "SIGTERM":
        assert (run.status, run.step, run.record.signal) == ("interrupted", 8, signal.SIGTERM)
    else:
        assert (run.status, run.step) == ("failed", 5)
        assert ("Rank 1 was killed" if how == "SIGKILL" else line_of("nets.py", "planted")) in run.error
        assert (how == "raises") == ("On rank 1" in (run.dir / "traceback.txt").read_text())
    (user / "armed").unlink()
    assert_close_runs(mlrun.resume(run, ["engine.devices=1"]), mlrun.train("torch.yaml", common))


def test_a_lightning_module_on_two_ranks_matches_one_and_counts_each_validation_row_once():
    common = ["dtype=float64", "data.random=false", "data.rows=16", "model.dropout=0", "model.norm=false"]
    # One batch an epoch, since Lightning's sampler for several ranks always shuffles.
    together = mlrun.train("lightning.yaml", [*common, "engine.devices=2"])
    alone = mlrun.train("lightning.yaml", common)
    for name in ("model/net.0.weight", "model/net.4.bias"):
        np.testing.assert_allclose(saved(together.dir)[name], saved(alone.dir)[name], atol=1e-8, rtol=0)
    for ours, theirs in zip(history(together.dir, "val"), history(alone.dir, "val"), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-8)


@pytest.mark.long
def test_a_lightning_module_on_two_ranks_resumes_to_the_same_bytes():
    resumed = mlrun.resume(stopped_at(7, "lightning.yaml", ["engine.devices=2"]))
    assert_same_run(resumed.dir, mlrun.train("lightning.yaml", ["engine.devices=2"]).dir)


def test_a_launcher_that_disagrees_with_the_config_is_refused(monkeypatch):
    for name, value in under_torchrun(0, 1).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(mlrun.InputError, match="torchrun has started 2 processes"):
        mlrun.train("torch.yaml")
