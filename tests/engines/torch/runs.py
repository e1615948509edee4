"""Training in this process, to a chosen step."""

import contextlib
from pathlib import Path

import numpy as np

from mlrun.config.schema import load_config
from mlrun.config.user_code import roots_for
from mlrun.experiment.execute import Observer
from mlrun.experiment.start import start_run
from support import history, saved


class StopAt(Observer):
    def __init__(self, step):
        self.step = step

    @contextlib.contextmanager
    def watching(self, loop):
        yield lambda record: record["step"] >= self.step and loop.request_stop()


def start(conf, overrides=(), observer=None):
    config, folder = load_config(conf, list(overrides))
    return start_run(config, roots_for(folder), observer or Observer())


def stopped_at(step, conf, overrides=()):
    run = start(conf, overrides, StopAt(step))
    assert (run.status, run.step) == ("interrupted", step), run.error
    return run


def assert_close_runs(one, other, tolerance=1e-8):
    first, second = saved(one.dir), saved(other.dir)
    assert first.keys() == second.keys()
    for name in first.keys() - {"engine/tree"}:  # which is text, and has a part for each rank
        np.testing.assert_allclose(first[name], second[name], rtol=0, atol=tolerance, err_msg=name)
    for ours, theirs in zip(history(one.dir), history(other.dir), strict=True):
        assert ours.keys() == theirs.keys() and ours.pop("split") == theirs.pop("split")
        np.testing.assert_allclose(list(ours.values()), [theirs[name] for name in ours], rtol=0, atol=tolerance)


def line_of(file, text):
    """As an error names it."""
    lines = Path(file).read_text().splitlines()
    return f"{file}, line {1 + next(index for index, line in enumerate(lines) if text in line)}"
