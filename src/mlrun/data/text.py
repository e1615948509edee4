"""Text as windows of bytes or characters, each with the next one at every position as its target."""

import logging
import sys
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from mlrun.data.dataset import DataRequest, Dataset, digest_array, slabs
from mlrun.data.decoding import NotText, TextFile, check_encoding
from mlrun.data.holdout import FileSettings
from mlrun.data.keys import Key, uniform_rows
from mlrun.data.listing import files_below, some
from mlrun.errors import InputError
from mlrun.graph import Arrays
from mlrun.settings import FilePath, Range, SettingError

log = logging.getLogger(__name__)

MAX_TEXT_BYTES = 2**31
UNKNOWN = "\ufffd"
_PYTHON_MANUAL = "Python's language reference"


@dataclass(frozen=True)
class Windows:
    """Windows that lie end to end. Training slides each by a random amount, so every epoch cuts the text anew."""

    tokens: np.ndarray
    context: int
    starts: np.ndarray
    slack: np.ndarray  # how far each may slide without leaving its passage

    @classmethod
    def over(cls, passages: list[np.ndarray], context: int) -> "Windows":
        starts, slack, offset = [], [], 0
        for passage in passages:
            within = np.arange(0, len(passage) - context, context)
            starts.append(offset + within)
            slack.append(np.minimum(context - 1, len(passage) - context - 1 - within))
            offset += len(passage)
        return cls(np.concatenate(passages), context, np.concatenate(starts), np.concatenate(slack))

    def __len__(self) -> int:
        return len(self.starts)

    def take(self, rows: np.ndarray, key: Key) -> Arrays:
        starts = self.starts[rows]
        if key.split == "train":
            starts = starts + (uniform_rows(key, "slide", rows.shape, len(rows)) * (self.slack[rows] + 1)).astype(int)
        windows = self.tokens[starts[:, None] + np.arange(self.context + 1)]
        return {"x": windows[:, :-1].astype(np.int64), "y": windows[:, 1:].astype(np.int64)}

    def targets(self) -> np.ndarray:
        return self.tokens[self.starts[:, None] + np.arange(1, self.context + 1)].astype(np.int64)

    def digest(self) -> bytes:
        return digest_array(self.tokens) + digest_array(self.starts)


@dataclass(frozen=True, kw_only=True)
class Text(FileSettings):
    name = "text"
    default_val_fraction = 0.1
    path: FilePath | None = None  # type: ignore[assignment]
    """A file, perhaps gzipped, or a folder whose text files are joined in order of name. By default, the language
    reference that comes with Python."""
    unit: Literal["bytes", "chars"] = "bytes"
    """A token is a byte of UTF-8, or one of the training text's characters, with one token for all others."""
    context: Annotated[int, Range(at_least=1, at_most=2**14)] = 64
    """Tokens in a window."""
    encoding: str | None = None
    """Any that Python knows. UTF-8, UTF-16, UTF-32 and Windows-1252 are found."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_encoding(self.encoding)
        if self.split_seed:
            raise SettingError("split_seed", "does nothing, since text is validated on one passage. Use data.folds.")

    def load(self, wanted: DataRequest) -> Dataset:
        texts = {} if self.path else {"train": _python_manual()}
        texts |= {split: read_text(path, self.encoding) for split, path in self.paths.items()}
        passages = {split: [_units(text, self.unit)] for split, text in texts.items()}
        size, source = len(passages["train"][0]), self.path or _PYTHON_MANUAL
        if self.holds_out("val" in passages):
            passages = self._divided(passages.pop("train")[0]) | passages
        preprocessing: dict[str, Any] = {"kind": "text", "unit": self.unit, "context": self.context}
        if self.unit == "chars":
            preprocessing["vocabulary"] = _vocabulary(passages["train"])
        splits = {}
        for split, parts in passages.items():
            splits[split] = Windows.over([_numbered(part, preprocessing) for part in parts], self.context)
            if not len(splits[split]):
                raise InputError(
                    f"{self.paths.get(split, source)}: the {split} text has {max(map(len, parts))} {self.unit}, and a "
                    f"window needs {self.context + 1}. Give more text, or lower data.context."
                )
        classes = tuple(preprocessing.get("vocabulary", range(256)))
        log.info("%s: %s %s, in windows of %d.", source, f"{size:,}", self.unit, self.context)
        return Dataset(splits, "classification", classes, preprocessing, positive=self.positive_class(classes))

    def _divided(self, units: np.ndarray) -> dict[str, list[np.ndarray]]:
        """Holds out one passage, since scattered windows would be too like their neighbours."""
        if self.folds:
            start, stop = ((self.fold + side) * len(units) // self.folds for side in (0, 1))
        else:
            start, stop = len(units) - round(len(units) * self.fraction), len(units)
        return {"train": [units[:start], units[stop:]], "val": [units[start:stop]]}


def read_text(path: Path, encoding: str | None = None) -> bytes:
    """A file, or a folder's text files one after another, as composed UTF-8 with \\n at the end of each line."""
    files = list(files_below(path)) if path.is_dir() else [path]
    too_much = InputError(f"{path} has more than the limit of {MAX_TEXT_BYTES:,} bytes of text. Use a part of it.")
    texts, binary, size = [], [], 0
    for file in files:
        blocks = []
        try:
            for block in TextFile(file, encoding).blocks():
                blocks.append(block)
                size += len(block)
                if max(size, file.stat().st_size) > MAX_TEXT_BYTES:
                    raise too_much
        except NotText:
            if file == path:
                raise
            binary.append(file.relative_to(path))
        text = b"".join(blocks).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        text = text if text.isascii() else unicodedata.normalize("NFC", text.decode()).encode()
        texts += [text, b"" if text.endswith(b"\n") else b"\n"] if text else []
    if binary:
        log.warning("%s: left out what is not text: %s.", path, some(binary))
    if not texts:
        raise InputError(f"{path} has no text. Name a text file, or a folder of them.")
    return b"".join(texts)


def tokens(text: str, preprocessing: Mapping[str, Any]) -> np.ndarray:
    """New text as a run's data.json numbers it."""
    composed = unicodedata.normalize("NFC", text).encode()
    return _numbered(_units(composed, preprocessing["unit"]), preprocessing).astype(np.int64)


def _python_manual() -> bytes:
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise SettingError("data.path", "is needed, since this Python has no manual. Name a text file.") from None
    # Topics repeat each other's paragraphs, which would put training text into the validation passage.
    paragraphs = (paragraph for name in sorted(topics) for paragraph in topics[name].split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs)).encode()


def _units(text: bytes, unit: str) -> np.ndarray:
    if unit == "bytes" or text.isascii():
        return np.frombuffer(text, np.uint8)
    return np.frombuffer(text.decode().encode("utf-32-le"), "<u4")


def _vocabulary(passages: list[np.ndarray]) -> str:
    """The characters of the training text, after one that stands for all others."""
    seen = np.zeros(sys.maxunicode + 1, bool)
    for passage in passages:
        for _, slab in slabs(passage):
            seen[slab] = True
    seen[ord(UNKNOWN)] = False
    return UNKNOWN + "".join(map(chr, np.flatnonzero(seen).tolist()))


def _numbered(units: np.ndarray, preprocessing: Mapping[str, Any]) -> np.ndarray:
    if preprocessing["unit"] == "bytes":
        return units
    vocabulary = preprocessing["vocabulary"]
    numbers = np.zeros(sys.maxunicode + 1, np.min_scalar_type(len(vocabulary)))
    numbers[list(map(ord, vocabulary))] = np.arange(len(vocabulary))
    return numbers[units]
