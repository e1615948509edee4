"""Cells that name things: categories, classes and groups."""

import re
import unicodedata
from typing import NamedTuple

import numpy as np

from mlrun.data.listing import natural
from mlrun.data.table.chunk import ERRORS, Chunk, factorize

_WHOLE = re.compile(r"(-?[0-9]+)\.0+")
_SIGNED = re.compile(r"[-+]?[0-9]{1,15}([.,][0-9]+)?")


class Labels(NamedTuple):
    typed: list[str]  # each different cell, tidied; "" for a missing one
    which: np.ndarray  # the index into `typed` of each row


def read_labels(chunk: Chunk, name: str) -> Labels:
    distinct, which = factorize(chunk.text(name))
    missing = {mark.strip().lower() for mark in chunk.reading.missing}
    missing.update(ERRORS if chunk.reading.version > 1 else ())
    typed = [" ".join(unicodedata.normalize("NFC", cell).replace("\0", "").split()) for cell in distinct.to_pylist()]
    return Labels(["" if cell.lower() in missing else cell for cell in typed], which)


def identity(label: str) -> str:
    """A key that is equal for spellings that programs swap on saving: 1 and 1.0, TRUE and true."""
    if label.lower() in ("true", "false"):
        return label.lower()
    whole = _WHOLE.fullmatch(label)
    return whole[1] if whole else label


def in_order(labels: set[str]) -> list[str]:
    if all(_SIGNED.fullmatch(label) for label in labels):
        return sorted(labels, key=lambda label: (float(label.replace(",", ".")), label))
    return sorted(labels, key=natural)


def numbered(labels: Labels, known: list[str]) -> np.ndarray:
    """Each row's place in `known`, or -1."""
    places = {identity(label): place for place, label in enumerate(known)}
    return np.array([places.get(identity(label), -1) for label in labels.typed], np.int32)[labels.which]
