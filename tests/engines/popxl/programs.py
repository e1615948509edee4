"""Experiments and Loops for tests that hold a Session themselves."""

from pathlib import Path

from mlrun.config.schema import load_config
from mlrun.tasks.assemble import assemble


class Notebook:
    """A journal in memory."""

    def __init__(self):
        self.records, self.checkpoints = [], []
        self.log, self.save = self.records.append, self.checkpoints.append


def make_task(*overrides, conf="digits_mlp"):
    return assemble(load_config(conf, list(overrides))[0], Path("unused"))


def fit(engine, task, state):
    """The final State, and the metric log."""
    notebook = Notebook()
    loop = task.start_loop(notebook)
    with engine.open(task.program, state) as session:
        session.fit(loop)
        assert loop.finished
        return session.state(), notebook.records


def steps_of(task, count):
    loop = task.start_loop(Notebook())
    return [loop.step_after(step) for step in range(count)]
