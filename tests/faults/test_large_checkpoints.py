"""Checkpoints that are large enough for a thread, a hard link and parts; and small ones, which go by the clock."""

import errno
import os
import shutil
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from safetensors.numpy import load_file

import mlrun
from faults.harness import FOLDER, contents, each_stage, interrupt, train
from mlrun.experiment import recorder
from mlrun.runs.checkpoint import Checkpoint, DamagedCheckpoint, read_checkpoint
from mlrun.runs.checkpoints import Checkpoints, Retention
from mlrun.runs.draft import Draft
from mlrun.runs.lazy import LiveArray, Shard
from mlrun.runs.shards import ShardWriter
from support import assert_same_run, saved

WIDE = ["model.hidden=[256,600]", "optimizer.lr=0.01", "run_id=a"]
BACKBONE = "model/head.3.weight"
FROZEN = [*WIDE, "optimizer.groups=[{match: head.3.*, frozen: true}]"]


def commit(checkpoints, arrays, step=0, untrained=()):
    checkpoints.folder.mkdir(exist_ok=True, parents=True)
    draft = Draft(checkpoints.folder, Checkpoint(arrays, {"step": step, "best": None}, untrained))
    draft.finish()
    checkpoints.commit([draft], None, Retention(1))


@given(
    st.dictionaries(
        st.text("ab/.é", min_size=1, max_size=4),
        arrays(
            st.sampled_from(["bool", "uint8", "int16", "int64", "float16", "float32", "float64", "complex64"]),
            array_shapes(min_dims=0, min_side=0, max_side=3),
        ).map(np.transpose),
        max_size=4,
    )
)
def test_the_safetensors_library_reads_what_is_written(tmp_path_factory, state):
    checkpoints = Checkpoints(tmp_path_factory.mktemp("run"))
    commit(checkpoints, state)
    for found in (load_file(checkpoints.last), read_checkpoint(checkpoints.last).arrays):
        assert {name: (a.dtype, a.shape, a.tobytes()) for name, a in found.items()} == {
            name: (a.dtype, a.shape, a.tobytes()) for name, a in state.items()
        }


def test_every_flipped_bit_is_found():
    checkpoints = Checkpoints(FOLDER)
    state = {"a": np.arange(2, dtype=ml_dtypes.bfloat16), "b": np.array([1 + 2j])}
    commit(checkpoints, state)
    assert {name: a.tolist() for name, a in read_checkpoint(checkpoints.last).arrays.items()} == {
        "a": [0, 1],
        "b": [1 + 2j],
    }
    content = checkpoints.last.read_bytes()
    for place in range(len(content)):
        flipped = bytearray(content)
        flipped[place] ^= 1 << place % 8
        checkpoints.last.write_bytes(flipped)
        with pytest.raises(DamagedCheckpoint):
            read_checkpoint(checkpoints.last)


def test_saving_and_reading_need_room_for_one_tensor():
    shape, checkpoints = (2**18,), Checkpoints(FOLDER)
    state = {f"model/{n}": LiveArray(shape, np.dtype("f4"), lambda n=n: np.full(shape, n, "f4")) for n in range(20)}
    tracemalloc.start()
    try:
        commit(checkpoints, state)
        means = [np.asarray(read).mean() for read in map(checkpoints.newest().arrays.get, state)]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert means == list(range(20)) and peak < 3 * 2**20


def test_an_array_with_a_lock_cannot_change_until_it_is_written():
    weight, slot, lock, checkpoints = np.ones(3), np.ones(3), threading.Lock(), Checkpoints(FOLDER)
    checkpoints.folder.mkdir(parents=True)
    state = {"weight": weight, "slot": LiveArray((3,), slot.dtype, lambda: slot, lock)}
    draft = Draft(checkpoints.folder, Checkpoint(state, {"step": 0, "best": None}))
    weight += 1
    assert lock.locked()
    draft.finish()
    assert not lock.locked() and [each.sum() for each in load_file(draft.path).values()] == [3, 3]


def test_best_is_the_same_file_as_last_and_a_copy_of_the_folder_resumes():
    unbroken = train(*WIDE, "scheduler=constant", "runs_dir=whole")
    train(*WIDE, "scheduler=constant", "trainer.epochs=1")
    assert (FOLDER / "checkpoints/best.safetensors").samefile(FOLDER / "checkpoints/last.safetensors")
    shutil.copytree(FOLDER, "elsewhere/a")
    assert_same_run(mlrun.resume("elsewhere/a", ["trainer.epochs=3"]).dir, unbroken.dir)


def test_frozen_weights_are_stored_once_and_serve_every_reader():
    run = train(*FROZEN, "trainer.keep_checkpoints=5")
    (part,) = (run.dir / "checkpoints/parts").iterdir()
    backbone = load_file(part)[BACKBONE]
    assert sum(backbone.tobytes() in content for content in contents(run.dir).values()) == 1
    # BatchNorm's statistics get no update either, but they change.
    assert BACKBONE not in saved(run.dir) and any("running_mean" in name for name in saved(run.dir))
    other = train(*WIDE, "run_id=b", f"trainer.init_from={run.dir}", "optimizer.lr=0")
    assert np.array_equal(saved(other.dir)[BACKBONE], backbone)
    assert mlrun.load(run).predict_proba(np.ones((1, 3))).sum() == pytest.approx(1)


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 10**5)])
def test_lost_frozen_weights_are_built_again(damage):
    unbroken = train(*FROZEN, "runs_dir=whole")
    interrupt(4, lambda: train(*FROZEN))
    damage(*(FOLDER / "checkpoints/parts").iterdir())
    with pytest.raises(mlrun.InputError, match=r"frozen-\w+.safetensors is (missing|damaged)"):
        mlrun.load(FOLDER)
    assert_same_run(mlrun.resume("a").dir, unbroken.dir)


@pytest.mark.long
def test_a_kill_at_every_stage():
    settings = [*FROZEN, "trainer.epochs=2"]
    unbroken = train(*settings, "runs_dir=whole")
    for _ in each_stage(lambda: train(*settings)):
        assert_same_run(train(*settings).dir, unbroken.dir)
        assert contents(FOLDER / "checkpoints/parts") == contents(unbroken.dir / "checkpoints/parts")
        assert not list(FOLDER.rglob("*.partial"))


@pytest.mark.parametrize("fails", [0, 3, 6])
def test_a_write_that_fails_in_the_background_fails_the_run(monkeypatch, fails):
    unbroken, finish = train(*WIDE, "runs_dir=whole"), Draft.finish

    def failing(draft):
        assert threading.current_thread() is not threading.main_thread()
        if draft.step == fails:
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        finish(draft)

    with monkeypatch.context() as patch, pytest.raises(mlrun.RunError, match="Input/output error"):
        patch.setattr(Draft, "finish", failing)
        train(*WIDE)
    assert not list(FOLDER.rglob("*.partial"))
    assert_same_run(mlrun.resume("a").dir, unbroken.dir)


def save_on_ranks(state, step, ranks):
    """Threads stand in for the ranks."""
    given, barrier = [None] * ranks, threading.Barrier(ranks, timeout=60)

    def on_rank(rank):
        def gather(value):
            given[rank] = value
            barrier.wait()
            gathered = list(given)
            barrier.wait()
            return gathered

        def shard(array):
            rows = -(-len(array) // ranks)
            return Shard(array[rank * rows :][:rows], rank * rows, array.shape)

        writer = ShardWriter(FOLDER, rank, gather, own_host=rank > 1)
        return writer({name: shard(array) for name, array in state.items()}, step, ["model/frozen"])

    Checkpoints(FOLDER).folder.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(ranks) as pool:
        whole = next(pool.map(on_rank, range(ranks)))
    commit(Checkpoints(FOLDER), whole, step, ("model/frozen",))


def test_shards_load_as_any_rows_and_go_with_their_checkpoint():
    draw, checkpoints = np.random.default_rng(0), Checkpoints(FOLDER)
    state = {"model/frozen": draw.normal(size=(301, 300)), "model/few": draw.normal(size=(2, 600))}
    for step, ranks in enumerate([4, 4, 4, 3, 3]):
        state["model/few"] += 1
        save_on_ranks(state, step, ranks)
        found = checkpoints.newest().arrays
        for name, array in state.items():
            assert np.array_equal(found[name], array) and np.array_equal(found[name][1:200], array[1:200])
        if step in (2, 4):
            assert len(list(checkpoints.parts.glob("frozen*"))) == ranks
            assert len(list(checkpoints.parts.glob("step*"))) == 2 * ranks
    next(checkpoints.parts.glob("step4.rank1*")).unlink()
    assert checkpoints.newest().step == 3


def test_ranks_share_the_frozen_part_until_one_of_them_changes_its_rows():
    checkpoints, state = Checkpoints(FOLDER), {"model/frozen": np.random.default_rng(0).normal(size=(301, 300))}
    commit(checkpoints, state, 0, tuple(state))
    (part,) = checkpoints.parts.iterdir()
    for step, ranks in enumerate([2, 2, 3], 1):
        save_on_ranks(state, step, ranks)
        assert list(checkpoints.parts.iterdir()) == [part]
        assert np.array_equal(checkpoints.newest().arrays["model/frozen"], state["model/frozen"])
    state["model/frozen"][-1, -1] += 1
    for step in (4, 5):
        save_on_ranks(state, step, 2)
        assert np.array_equal(checkpoints.newest().arrays["model/frozen"], state["model/frozen"])
    assert not part.exists()


def test_saving_by_the_clock_writes_less_and_leaves_the_same_folder(monkeypatch):
    written, settings = [], ["trainer.epochs=30", "trainer.checkpoint_every_steps=null", "trainer.keep_checkpoints=2"]
    finish = Draft.finish
    monkeypatch.setattr(Draft, "finish", lambda draft: (written.append(draft.step), finish(draft)))
    monkeypatch.setattr(recorder, "time", type("Stopped", (), {"monotonic": lambda: 0}))
    held = train(*settings)
    assert 0 < held.best["step"] < held.step - 6 and written == sorted({0, 2, held.best["step"], 56, 58, 60})
    each = train(*settings, "trainer.checkpoint_every_steps=2")
    assert contents(Path(held.dir, "checkpoints")) == contents(Path(each.dir, "checkpoints"))
