"""Random streams that follow from the seed and a position in the run, so that none has to be saved."""

import math
import random
import sys
import zlib
from typing import NamedTuple

import numpy as np


class Key(NamedTuple):
    """Where a microbatch lies in the run."""

    seed: int
    split: str
    step: int  # finished updates; 0 outside training, so that every validation sees the same draws
    row: int  # of its first example, within the step's whole batch or the scored split


def stream(seed: int, *names: int | str) -> np.random.Generator:
    # The length is included because NumPy ignores trailing zeros in a seed.
    words = [seed, len(names), *(zlib.crc32(name.encode()) if isinstance(name, str) else name for name in names)]
    # An array is the same seed as a list, and NumPy reads it in half the time.
    fit = all(type(word) is int and 0 <= word < 2**32 for word in words)
    return np.random.Generator(np.random.PCG64(np.array(words, np.uint32) if fit else words))


def generator_state(key: Key, name: str) -> bytes:
    """Where the `uniform_rows` of a whole batch begin: PCG64's state and increment, in 16 little-endian bytes each."""
    state = stream(key.seed, key.split, key.step, name).bit_generator.state["state"]
    return state["state"].to_bytes(16, "little") + state["inc"].to_bytes(16, "little")


def uniform_rows(key: Key, name: str, shape: tuple[int, ...], rows: int) -> np.ndarray:
    """This microbatch's slice of noise drawn for the whole batch, so that splitting the batch changes no draw."""
    size = math.prod(shape)
    skip = key.row * size // rows
    generator = stream(key.seed, key.split, key.step, name)
    generator.bit_generator.advance(skip // 2)  # type: ignore[attr-defined]  # each word gives two float32 draws
    return generator.random(size + skip % 2, np.float32)[skip % 2 :].reshape(shape)


def reseed_globals(seed: int, *names: int | str) -> None:
    """Seeds the generators that a user's code draws from without saying so."""
    word = int(stream(seed, *names).integers(2**32))
    random.seed(word)
    np.random.seed(word)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(word)
