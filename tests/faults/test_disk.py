"""A disk that is full, and folders that cannot be written."""

import contextlib
import ctypes
import errno
import io
import itertools
import os
import resource
import shutil
from pathlib import Path

import pytest

import mlrun
from faults.harness import FOLDER, contents, descendants, interrupt, train
from support import assert_same_run, command, on_engines


@contextlib.contextmanager
def full_after(writes):
    """Yields a list that is not empty once a write has failed."""
    counter, failed = itertools.count(), []

    def write(*_):
        if next(counter) >= writes:
            failed.append(True)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def opening(path, mode="r", *arguments, opened=io.open, **options):
        if "runs/" in str(path) and "r" not in mode and not os.path.exists(path):
            write()
        return opened(path, mode, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", write)
        patch.setattr(io, "open", opening)
        yield failed


@on_engines("numpy")
@pytest.mark.parametrize("resuming", [False, True], ids=["new", "resumed"])
def test_a_disk_that_fills_at_any_write(engine, resuming):
    unbroken = train(*engine, "runs_dir=whole")
    for writes in itertools.count():
        shutil.rmtree("runs", ignore_errors=True)
        if resuming:
            interrupt(4, lambda: train(*engine, "run_id=a"))
        with full_after(writes) as failed:
            try:
                train(*engine, "run_id=a")
            except mlrun.MlrunError as error:
                assert "No space left on device" in str(error) and "Errno" not in str(error)
            else:
                assert not failed
                break
        assert not list(Path("runs").rglob("*.partial"))
        assert_same_run(train(*engine, "run_id=a").dir, unbroken.dir)
    assert writes > 5


@on_engines("numpy")
def test_a_write_that_the_kernel_cuts_short(engine):
    settings = [*engine, "trainer.epochs=40"]
    unbroken = train(*settings, "runs_dir=whole")
    limit = max(len(content) for name, content in contents(unbroken.dir).items() if name.suffix != ".jsonl") + 2000
    assert limit < (unbroken.dir / "metrics.jsonl").stat().st_size

    def limited():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    uncached = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}  # Python would keep a .pyc that the limit cut short
    done = command("train", "conf=small.yaml", *settings, "run_id=a", preexec_fn=limited, env=uncached)
    assert (done.returncode, descendants()) == (1, [])
    assert "File too large" in done.stderr and "Traceback" not in done.stderr
    assert not (FOLDER / "metrics.jsonl").read_text().endswith("\n")
    assert_same_run(mlrun.resume("a").dir, unbroken.dir)


def without_privilege(*arguments):
    def obey_modes():
        if os.geteuid() == 0:
            for capability in (1, 2):  # CAP_DAC_OVERRIDE and CAP_DAC_READ_SEARCH
                assert ctypes.CDLL(None).prctl(24, capability, 0, 0, 0) == 0  # PR_CAPBSET_DROP

    done = command(*arguments, preexec_fn=obey_modes)
    assert "Traceback" not in done.stderr, done.stderr
    return done


@pytest.fixture
def read_only():
    """runs/ holds `a`, which is interrupted, and `done`."""
    interrupt(3, lambda: train("run_id=a"))
    train("run_id=done")
    paths, before = [Path("runs"), *Path("runs").rglob("*")], contents("runs")
    for path in paths:
        path.chmod(0o555)
    yield
    for path in paths:
        path.chmod(0o755)
    assert contents("runs") == before


@pytest.mark.parametrize(
    "arguments",
    [
        "train conf=small.yaml",
        "resume a",
        *(pytest.param(each, marks=pytest.mark.long) for each in ("sweep conf=small.yaml seed=0,1", "rm a --yes")),
    ],
)
def test_writing_to_a_read_only_folder_is_refused(read_only, arguments):
    done = without_privilege(*arguments.split())
    assert done.returncode == 2 and "Permission denied" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    "arguments",
    [
        "eval a",
        *(
            pytest.param(each, marks=pytest.mark.long)
            for each in ("ls", "show a", "report a done --out r.html", "export done --out w.safetensors", "cancel a")
        ),
    ],
)
def test_a_read_only_run_can_be_used(read_only, arguments):
    assert without_privilege(*arguments.split()).returncode == 0
