"""Continuing a prompt with a text model."""

import logging
import math

import numpy as np

from mlrun.data.listing import shown, some
from mlrun.data.text import tokens
from mlrun.errors import InputError
from mlrun.inference.inputs import takes_tokens
from mlrun.tasks.predictor import Predictor
from mlrun.tasks.saved_run import SavedRun

log = logging.getLogger(__name__)

MAX_LENGTH = 100_000


def refuse_own_tokens(saved: SavedRun) -> None:
    """mlrun continues a prompt only in the tokens of data=text."""
    if takes_tokens(saved) and not saved.classes:
        raise InputError(
            f"{saved.run.id} has a tokenizer of its own, so generate in Python: tokenize the prompt, pass that to "
            f'mlrun.load("{saved.run.id}").module.generate, and decode the result. docs/fine-tuning.md shows how.'
        )


def continue_text(predictor: Predictor, prompt: str, length: int = 200, temperature: float = 0.8, seed: int = 0) -> str:
    """What follows the prompt. A temperature of 0 always takes the likeliest token."""
    preprocessing = predictor.saved.preprocessing
    if not 1 <= length <= MAX_LENGTH or not 0 <= temperature < math.inf or seed < 0:
        raise InputError(f"The length must be from 1 to {MAX_LENGTH:,}, and the temperature and seed at least 0.")
    if not prompt:
        raise InputError("The prompt is empty. Give at least one character to continue.")
    prompt = prompt.encode(errors="replace").decode()
    context, vocabulary = preprocessing["context"], preprocessing.get("vocabulary")
    numbers = tokens(prompt, preprocessing)[-context:].tolist()
    if vocabulary and 0 in numbers:
        strange = map(shown, sorted(set(prompt[-context:]) - set(vocabulary)))
        log.warning("The prompt has characters that training never saw: %s.", some(strange))
    start, generator = len(numbers), np.random.default_rng(seed)
    for _ in range(length):
        window = numbers[-context:]
        # The model has only met full windows. It cannot see ahead, so what fills the end does not matter.
        logits = predictor({"x": np.array([window + [0] * (context - len(window))])})[0, len(window) - 1]
        scores = logits[: len(predictor.saved.classes)].astype(np.float64)
        if vocabulary:
            scores[0] = -np.inf  # the unknown character
        numbers.append(int((scores + temperature * generator.gumbel(size=len(scores))).argmax()))
    made = numbers[start:]
    return "".join(vocabulary[each] for each in made) if vocabulary else bytes(made).decode(errors="replace")
