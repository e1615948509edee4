"""`mlrun.load`: finding a trained run, and its model as a Python object."""

import contextlib
import functools
import logging
import os
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from mlrun.errors import InputError
from mlrun.inference.answers import Answers, interpret, labelled
from mlrun.inference.generate import continue_text
from mlrun.inference.inputs import read_inputs
from mlrun.launchers.queue import find_run_or_sweep
from mlrun.runs.run import Run, require_begun
from mlrun.tasks.predictor import predictor_for
from mlrun.tasks.saved_run import SavedRun, read_saved

if TYPE_CHECKING:
    from mlrun.stochastic import Program

log = logging.getLogger(__name__)


def load(run: Run | str | os.PathLike[str], checkpoint: Literal["best", "last"] = "best") -> "TrainedModel":
    """A run's trained model, which needs nothing but the run's folder. This imports the modules in its code/."""
    reference = os.fspath(run.dir if isinstance(run, Run) else run)
    return TrainedModel(read_saved(find_trained(reference, Path("runs")), checkpoint))


def find_trained(reference: str, runs_dir: Path) -> Run:
    """A run, or the best trial of a sweep."""
    found = find_run_or_sweep(reference, runs_dir)
    if winner := found.record.winner:
        log.info("%s is a sweep, so this is its best trial, %s.", found.id, winner)
        return require_begun(find_run_or_sweep(str(found.dir / winner), runs_dir))
    return require_begun(found)


class TrainedModel:
    """Its methods take a path as `mlrun predict` does, or the same in memory: an array, a dict of arrays or of
    columns, a list of rows as dicts, a DataFrame, or a list of image paths. They apply the run's preprocessing.
    """

    def __init__(self, saved: SavedRun) -> None:
        self._saved = saved
        with self._running():
            self._predictor = predictor_for(saved)

    @functools.cached_property
    def program(self) -> "Program":
        """Of a stochastic run: the Program, whose ops hold the trained weights."""
        with self._running():
            return self._predictor.program()

    @property
    def classes(self) -> tuple[Any, ...]:
        """The labels, in the order of `predict_proba`'s columns. Empty for regression."""
        return self._saved.classes

    def predict(self, inputs: Any) -> Any:
        """An array with each row's label, or its value in the target's own units. A text model continues a prompt."""
        if self._saved.data_kind == "text":
            return self.generate(inputs)
        return labelled(self._saved, self._answers(inputs))

    def predict_proba(self, inputs: Any) -> np.ndarray:
        probabilities = self._answers(inputs).probabilities
        if probabilities is None:
            raise InputError(f"{self._saved.run.id} does not predict classes, so it has no probabilities. Use predict.")
        return probabilities

    def outputs(self, inputs: Any) -> np.ndarray:
        """What the model itself returns, such as logits. A text model takes an array of token numbers."""
        self._saved.require_inputs("predict from")
        outputs, rows = [], 0
        with self._running():
            for x, _ in read_inputs(self._saved, inputs, self._predictor.rows_at_once):
                outputs.append(self._predictor(x, rows))
                rows += len(outputs[-1])
        if not outputs:
            raise InputError("The input has no rows. Give at least one.")
        return np.concatenate(outputs)

    def generate(self, prompt: str, length: int = 200, temperature: float = 0.8, seed: int = 0) -> str:
        """The text that follows the prompt."""
        if self._saved.data_kind != "text" or not isinstance(prompt, str):
            raise InputError("Continuing a prompt needs a model that was trained on data=text, and a string.")
        with self._running():
            return continue_text(self._predictor, prompt, length, temperature, seed)

    def __repr__(self) -> str:
        return f"<TrainedModel of {self._saved.run.id} at step {self._saved.checkpoint.step}>"

    def _answers(self, inputs: Any) -> Answers:
        return interpret(self._saved, self.outputs(inputs))

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Running a model seeds the global generators, but the caller's draws must go on as they would have."""
        python, numpy, torch = random.getstate(), np.random.get_state(), sys.modules.get("torch")
        try:
            with self._saved.importing_code(), torch.random.fork_rng([]) if torch else contextlib.nullcontext():
                yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
