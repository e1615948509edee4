"""`mlrun.load`: a trained model as a Python object."""

import contextlib
import functools
import os
import random
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from mlrun.errors import InputError
from mlrun.inference.ensemble import Ensemble, read_ensemble
from mlrun.inference.generate import continue_text, refuse_own_tokens
from mlrun.inference.heads import Answers, Head, warn_if_uncalibrated
from mlrun.launchers.queue import find_run_or_sweep
from mlrun.runs.run import Run

if TYPE_CHECKING:
    from mlrun.stochastic import Program


def load(
    run: Run | str | os.PathLike[str], checkpoint: Literal["best", "last"] = "best", ensemble: bool | None = None
) -> "TrainedModel":
    """A run's trained model, which needs nothing but the run's folder. This imports the modules in its code/.

    Of a sweep it is the best setting: with `ensemble`, and by default where it has folds, the mean over its trials.
    """
    reference = os.fspath(run.dir if isinstance(run, Run) else run)
    return TrainedModel(read_ensemble(find_run_or_sweep(reference, Path("runs")), checkpoint, ensemble))


class TrainedModel:
    """Its methods take a path as `mlrun predict` does, or the same in memory: an array, a dict of arrays or of
    columns, a list of rows as dicts, a DataFrame, or a list of image paths. They apply the run's preprocessing.
    Where the targets are of mixed kinds, each prediction is a dict by target.
    """

    def __init__(self, model: Ensemble) -> None:
        self._model, self._saved = model, model.first
        warn_if_uncalibrated(model.first)
        with self._running():
            self._predictor = model.predictors[0]

    @functools.cached_property
    def program(self) -> "Program":
        """Of a stochastic run: the Program, whose ops hold the trained weights."""
        with self._running():
            return self._predictor.program()

    @property
    def module(self) -> Any:
        """Of a torch or Lightning run: the `torch.nn.Module`, with its trained weights and in eval mode."""
        if not self._model.is_single:
            raise InputError("An ensemble has a module for each trial. Load one trial, or pass ensemble=False.")
        return self._predictor.module()

    @property
    def classes(self) -> tuple[Any, ...]:
        """The labels, in the order of `predict_proba`'s columns. Empty for regression."""
        return self._saved.classes

    def predict(self, inputs: Any, threshold: float | None = None) -> Any:
        """An array with each row's label, or its value in the target's own units. A text model continues a prompt.

        Of two classes, the positive one is predicted from a probability of `threshold` on.
        """
        self._model.check_threshold(threshold)
        if self._saved.data_kind == "text":
            return self.generate(inputs)
        return self._by_target([(head, head.labelled(each)) for head, each in self._answers(inputs, threshold)])

    def predict_proba(self, inputs: Any) -> Any:
        found = [(head, each.probabilities) for head, each in self._answers(inputs) if each.probabilities is not None]
        if not found:
            raise InputError(f"{self._saved.run.id} does not predict classes, so it has no probabilities. Use predict.")
        return self._by_target(found)

    def predict_quantiles(self, inputs: Any) -> np.ndarray:
        """A column for each of `loss.quantiles`, rising. Several targets lie along a further axis."""
        quantiles = self._answers(inputs)[0][1].quantiles
        if quantiles is None:
            raise InputError(f"{self._saved.run.id} has no quantiles. Train it with loss=quantile.")
        return quantiles

    def outputs(self, inputs: Any) -> np.ndarray:
        """What the model itself returns, such as logits. A text model takes an array of token numbers."""
        self._saved.require_inputs("predict from")
        with self._running():
            outputs = [output for output, _ in self._model.outputs(inputs)]
        if not outputs:
            raise InputError("The input has no rows. Give at least one.")
        return np.concatenate(outputs)

    def generate(self, prompt: str, length: int = 200, temperature: float = 0.8, seed: int = 0) -> str:
        """The text that follows the prompt."""
        refuse_own_tokens(self._saved)
        if self._saved.data_kind != "text" or not isinstance(prompt, str):
            raise InputError("Continuing a prompt needs a model that was trained on data=text, and a string.")
        with self._running():
            return continue_text(self._predictor, prompt, length, temperature, seed)

    def __repr__(self) -> str:
        return f"<TrainedModel of {self._model}>"

    def _answers(self, inputs: Any, threshold: float | None = None) -> list[tuple[Head, Answers]]:
        return list(zip(self._model.heads, self._model.answers(self.outputs(inputs), threshold), strict=True))

    def _by_target(self, found: list[tuple[Head, Any]]) -> Any:
        return found[0][1] if len(self._model.heads) == 1 else {head.names[0]: each for head, each in found}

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
