"""Reading a text file, gzipped or not and in whatever encoding, as blocks of UTF-8."""

import codecs
import contextlib
import gzip
import io
import logging
import math
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from mlrun.errors import InputError
from mlrun.settings import SettingError

log = logging.getLogger(__name__)

BLOCK_BYTES = 2**23
MAX_UNPACKED_BYTES = 2**34
MAX_PACKING_RATIO = 500  # real tables reach about 100; gzip's own maximum is 1,032
_RATIO_FROM = 2**26
_UNICODE = ["ascii", "utf_8", "utf_16", "utf_32"]


class NotText(InputError):
    """The file is binary, or in an encoding that has to be named."""


class _ShortReads:
    """Limits gzip's read-ahead (large from Python 3.12), so that the file's position tells what is unpacked."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file, self.seek = file, file.seek

    def read(self, size: int) -> bytes:
        return self._file.read(min(size, 2**13))


def check_encoding(encoding: str | None) -> None:
    try:
        "a".encode(encoding or "utf-8")
    except (LookupError, ValueError):
        raise SettingError("encoding", f"is '{encoding}'. Name one such as utf-8, cp1252 or shift_jis.") from None


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InputError(f"{path} is damaged ({error}). Save or copy it again.") from error
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error


def find_encoding(raw: bytes, legacy: str = "cp1252") -> str | None:
    """The encoding of `raw`, or None if it is neither Unicode nor text in the `legacy` encoding."""
    from charset_normalizer import from_bytes

    unmarked = ["utf_16_le", "utf_16_be"] if b"\0" in raw else []
    # Not its `best()`, which at any threshold reads some valid UTF-8 that is rich in symbols as Windows-1252.
    matches = from_bytes(
        raw, cp_isolation=[*_UNICODE, legacy, *unmarked], threshold=math.inf, preemptive_behaviour=False
    )
    fitting = (each for each in matches if each.bom or each.chaos < 1 or (each.encoding in _UNICODE and not unmarked))
    return min((each.encoding for each in fitting), key=lambda name: name not in _UNICODE, default=None)


def warn_if_not_unicode(path: Path, raw: bytes, encoding: str, fix: str) -> None:
    """Shows a word of a file that was taken for Windows-1252, since most other encodings can pass for it."""
    if encoding == "cp1252":
        start = next((found.start() for found in re.finditer(rb"[\x80-\xff]", raw)), 0)
        word = re.search(rb"[A-Za-z]*[\x80-\xff][A-Za-z\x80-\xff]*", raw[max(start - 20, 0) : start + 20])
        message = "%s is not Unicode. Read as Windows-1252, it has %r. If that is garbled, %s."
        log.warning(message, path, word[0].decode(encoding) if word else "", fix)


class TextFile:
    def __init__(
        self, path: Path, encoding: str | None = None, legacy: str | None = None, size: int | None = None
    ) -> None:
        self.path, self._size = path, min(size or BLOCK_BYTES, BLOCK_BYTES)
        self._legacy = legacy and codecs.lookup(legacy).name
        self.encoding = encoding  # None for as long as all that was read is ASCII

    def blocks(self) -> Iterator[bytes]:
        decoder, done = None, 0
        for block in self._raw_blocks():
            encoding = self.encoding or find_encoding(block, self._legacy or "cp1252")
            if encoding is None:
                raise NotText(
                    f"{self.path} is not a text file in UTF-8, UTF-16, UTF-32 or Windows-1252. Save it as UTF-8, or "
                    "set data.encoding, for example to latin-1, cp1251, shift_jis or gbk."
                )
            if self.encoding is None and block.isascii() and encoding in ("ascii", "utf_8"):
                yield block
            else:
                if not (self.encoding or self._legacy):
                    warn_if_not_unicode(self.path, block, encoding, "set data.encoding")
                self.encoding = codecs.lookup(encoding).name
                decoder = decoder or codecs.getincrementaldecoder(encoding)()
                text = self._decode(decoder, block, done)
                yield (text if done else text.lstrip("\ufeff")).encode(errors="replace")
            done += len(block)
        if decoder:
            self._decode(decoder, b"", done)

    def _raw_blocks(self) -> Iterator[bytes]:
        with reading(self.path), self.path.open("rb") as stored:
            packed = stored.peek(2)[:2] == b"\x1f\x8b"
            file, size = gzip.GzipFile(mode="rb", fileobj=_ShortReads(stored)) if packed else stored, 0
            while block := _whole_characters(file, self._size):
                size += len(block)
                if packed and size > min(MAX_UNPACKED_BYTES, max(_RATIO_FROM, MAX_PACKING_RATIO * stored.tell())):
                    raise InputError(
                        f"{self.path} unpacks to more than {MAX_UNPACKED_BYTES:,} bytes or {MAX_PACKING_RATIO} times "
                        "its size, which is the limit. If that is meant, unpack it first."
                    )
                yield block

    def _decode(self, decoder: codecs.IncrementalDecoder, block: bytes, done: int) -> str:
        try:
            return decoder.decode(block, final=not block)
        except UnicodeError as error:
            start = getattr(error, "start", 0)
            line = block.count(b"\n", 0, start) + 1
            place = f"byte {done + start:,}" if done else f"line {line}"
            raise InputError(
                f"{self.path}, {place}: this is not {self.encoding} text. Save it as UTF-8, or set data.encoding."
            ) from None


def _whole_characters(file: io.BufferedIOBase, size: int) -> bytes:
    """About `size` bytes: a multiple of four, of which the last is ASCII, so that no character is cut in two."""
    parts = [file.read(size + -size % 4)]
    while not parts[-1][-1:].isascii() and len(parts) < 2**16:
        parts.append(file.read(4))
    return b"".join(parts)
