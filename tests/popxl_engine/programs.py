"""Experiments and Loops for tests that hold a Handle themselves."""

from pathlib import Path

from mlrun.experiment.assemble import assemble
from mlrun.experiment.config.schema import load_config
from mlrun.training.loop import Loop


class Notebook:
    """A journal in memory."""

    def __init__(self):
        self.records, self.checkpoints = [], []
        self.log, self.save = self.records.append, self.checkpoints.append


def experiment(*overrides, conf="digits_mlp"):
    return assemble(load_config(conf, list(overrides))[0], Path("unused"))


def fit(engine, recipe, state):
    """The final State, and the metric log."""
    notebook = Notebook()
    loop = Loop(recipe, notebook)
    with engine.open(recipe.program, state) as handle:
        handle.fit(loop)
        assert loop.finished
        return handle.state(), notebook.records


def steps_of(recipe, count):
    loop = Loop(recipe, Notebook())
    return [loop.step_after(step) for step in range(count)]
