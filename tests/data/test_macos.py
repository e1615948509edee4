"""What macOS lacks, mocked on this system. None of this has run on a Mac."""

import logging
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import threadpoolctl

import mlrun
from mlrun.data import workers
from mlrun.engines.numpy import engine
from support import assert_same_run

OWN = """
import os, threading
import numpy as np

class Rows:
    def __init__(self, locked):
        self.noise, self.lock = lambda: np.random.normal(size=3), threading.Lock() if locked else None

    def __len__(self):
        return 16

    def __getitem__(self, row):
        open(f"read-by-{os.getpid()}", "w").close()
        return self.noise() + row % 2, row % 2

def rows(locked=False):
    return {"train": Rows(locked), "val": Rows(locked)}
"""
SETTINGS = ["data._target_=own.rows", "model=mlp", "model.hidden=[4]", "trainer.epochs=2", "trainer.batch_size=4"]


def as_on_macos(monkeypatch, module):
    monkeypatch.setattr(module, "sys", SimpleNamespace(**vars(sys) | {"platform": "darwin"}))


@pytest.mark.parametrize(("locked", "readers"), [(False, 3), (True, 1)], ids=["picklable", "not picklable"])
def test_loader_workers_do_not_fork_and_change_no_number(project, monkeypatch, caplog, locked, readers):
    Path("own.py").write_text(OWN)
    plain = mlrun.train(None, SETTINGS)
    as_on_macos(monkeypatch, workers)
    monkeypatch.delattr(os, "fork")
    monkeypatch.delitem(sys.modules, "torch", raising=False)  # which each worker would take seconds to import
    run = mlrun.train(None, [*SETTINGS, f"data.locked={locked}", "data.num_workers=2"])
    assert_same_run(run.dir, plain.dir)
    assert len(list(project.glob("read-by-*"))) == readers
    assert ("read without them" in caplog.text) == locked


@pytest.mark.parametrize(
    ("limit", "asked", "threads", "warned"),
    [("", None, 8, False), ("3", None, 3, False), ("", 2, 2, True), ("2", 2, 2, False)],
)
def test_a_blas_that_cannot_be_seen_has_every_core(monkeypatch, caplog, limit, asked, threads, warned):
    as_on_macos(monkeypatch, engine)
    monkeypatch.setattr(threadpoolctl, "threadpool_info", list)
    monkeypatch.setattr(engine, "count_cores", lambda: 8)
    monkeypatch.setenv("VECLIB_MAXIMUM_THREADS", limit)
    with caplog.at_level(logging.WARNING):
        assert engine.NumpyEngine(threads=asked).resolved().threads == threads
    assert ("VECLIB_MAXIMUM_THREADS" in caplog.text) == warned


def test_cores_are_counted_without_an_affinity_mask(monkeypatch):
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    assert engine.count_cores() == 1


def test_torchs_loader_workers_are_left_as_they_are_without_sigwaitinfo(monkeypatch):
    from torch.utils.data import DataLoader

    from mlrun.tasks.lightning.workers import KeepingWorkers

    monkeypatch.delattr(signal, "sigwaitinfo", raising=False)
    loader = KeepingWorkers().process_dataloader(DataLoader(range(3), num_workers=1))
    assert loader.worker_init_fn is None
