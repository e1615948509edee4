"""Reading a text file, gzipped or not and in whatever encoding, as blocks of UTF-8."""

import codecs
import contextlib
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from mlrun.errors import InputError
from mlrun.settings import SettingError

BLOCK_BYTES = 2**23
MAX_UNPACKED_BYTES = 2**34
MAX_PACKING_RATIO = 500  # real tables reach about 100; gzip's own maximum is 1,032
_RATIO_FROM = 2**26
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
# Western text has an accent here and there. Whole words of high bytes are Cyrillic, Greek or East Asian.
_NOT_WESTERN = re.compile(rb"[\x80-\xff]{4}|(?:[\x81-\x90][\x40-\xff]){2}")


class NotText(InputError):
    """The file is binary."""


class _ShortReads:
    """From Python 3.12 gzip reads far ahead, so a file's position would no longer say how much has been unpacked."""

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


class TextFile:
    """Without a given encoding: what a byte-order mark says, else UTF-8, else `legacy` or Windows-1252."""

    def __init__(
        self, path: Path, encoding: str | None = None, legacy: str | None = None, size: int | None = None
    ) -> None:
        self.path, self._legacy, self._size = path, legacy, min(size or BLOCK_BYTES, BLOCK_BYTES)
        self.encoding = encoding  # None for as long as all that was read is ASCII

    def blocks(self) -> Iterator[bytes]:
        decoder, done = None, 0
        for block in self._raw_blocks():
            if not done:
                self.encoding = self.encoding or self._wide_encoding(block)
            if self.encoding is None and block.isascii():
                yield block
            else:
                self.encoding = self.encoding or self._narrow_encoding(block)
                decoder = decoder or codecs.getincrementaldecoder(self.encoding)()
                text = self._decode(decoder, block, done)
                yield (text if done else text.lstrip("\ufeff")).encode(errors="replace")
            done += len(block)
        if decoder:
            self._decode(decoder, b"", done)

    def _raw_blocks(self) -> Iterator[bytes]:
        with reading(self.path), self.path.open("rb") as stored:
            packed = stored.peek(2)[:2] == b"\x1f\x8b"
            file, size = gzip.GzipFile(mode="rb", fileobj=_ShortReads(stored)) if packed else stored, 0
            while block := file.read(self._size):
                size += len(block)
                if packed and size > min(MAX_UNPACKED_BYTES, max(_RATIO_FROM, MAX_PACKING_RATIO * stored.tell())):
                    raise InputError(
                        f"{self.path} unpacks to more than {MAX_UNPACKED_BYTES:,} bytes or {MAX_PACKING_RATIO} times "
                        "its size, which is the limit. If that is meant, unpack it first."
                    )
                yield block

    def _wide_encoding(self, start: bytes) -> str | None:
        marked = next((name for mark, name in _MARKS.items() if start.startswith(mark)), None)
        head = start[:4096]
        even, odd = head[::2].count(0), head[1::2].count(0)
        if marked or (max(even, odd) > len(head) / 5 and min(even, odd) < len(head) / 50):
            return marked or ("utf-16-le" if odd > even else "utf-16-be")
        if len(re.findall(rb"[\x00-\x08\x0e-\x19\x1c-\x1e]", head)) > max(2, len(head) / 25):
            raise NotText(f"{self.path} is not a text file. Check the path, or export it again.")
        return None

    def _narrow_encoding(self, block: bytes) -> str:
        try:
            codecs.getincrementaldecoder("utf-8")().decode(block, final=len(block) < self._size)
        except UnicodeDecodeError as error:
            if self._legacy:
                return self._legacy
            # UTF-8 with a fault is refused where the fault is, rather than garbled throughout.
            if not block[: error.start].isascii():
                return "utf-8"
            if _NOT_WESTERN.search(block):
                raise InputError(
                    f"{self.path} is neither UTF-8 nor Western text. Save it as UTF-8, or set data.encoding, for "
                    "example to cp1251, shift_jis or gbk."
                ) from None
            return "cp1252"
        return "utf-8"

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
