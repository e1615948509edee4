"""Reading a table of any format, which its content tells, whole or a Chunk at a time."""

import dataclasses
import logging
import re
from collections.abc import Iterator
from pathlib import Path

from mlrun.data.decoding import TextFile
from mlrun.data.decoding import reading as reading_file
from mlrun.data.listing import shown
from mlrun.data.table.chunk import Chunk, Reading, check_size, joined
from mlrun.data.table.delimited import Delimited
from mlrun.data.table.rows import data_rows
from mlrun.errors import InputError

log = logging.getLogger(__name__)


def read_table(path: Path, reading: Reading) -> Chunk:
    chunks, rows = [], 0
    for chunk in read_chunks(path, reading):
        chunks.append(chunk)
        rows += chunk.rows
        check_size(path, rows, len(chunk.columns))
    return joined(chunks)


def read_chunks(path: Path, reading: Reading) -> Iterator[Chunk]:
    """At least one, each with rows. JSON may lack a key in some, so the last is only given if the file had them all."""
    held, absent, first = list[Chunk](), set(reading.expected), True
    for chunk in _by_format(path, reading):
        if chunk.rows:
            held.append(chunk)
            absent = {name for name in absent if chunk.find(name) is None}
        # A short last chunk is joined to the one before, so that what stands under the table is seen whole.
        if len(held) > (2 if chunk.laid_out and reading.version > 1 else 1):
            ready, first = data_rows(held.pop(0), first, last=False), False
            yield from [ready] if ready.rows else []
    last = data_rows(joined(held), first, last=True) if held else None
    if last is None or not last.rows:
        raise InputError(f"{path} has no rows of data. Export it again.")
    yield dataclasses.replace(last, sparse=last.sparse and not absent)


def _by_format(path: Path, reading: Reading) -> Iterator[Chunk]:
    with reading_file(path):
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a file. Name one table, or use data=images for a folder of images.")
        with path.open("rb") as stored:
            magic = stored.read(4)
    if magic == b"PAR1":
        from mlrun.data.table.records import parquet_chunks

        _refuse(path, reading, "Parquet", "separator", "encoding", "header", "sheet")
        return parquet_chunks(path, reading)
    if magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        from mlrun.data.table.workbook import workbook_chunks

        _refuse(path, reading, "a workbook", "separator", "encoding")
        return workbook_chunks(path, reading)
    file = TextFile(path, reading.encoding, reading.usual_encoding, reading.block_bytes)
    start = next(file.blocks(), b"")
    if file.encoding == "cp1252" and not (reading.encoding or reading.usual_encoding):
        word = re.search(rb"[A-Za-z]{0,20}(?:[\x80-\xff]++[A-Za-z]{0,20}){1,9}", start)
        message = "%s is not Unicode. Read as Windows-1252, it has %s. If that is garbled, set data.encoding."
        log.warning(message, path, shown(word[0].decode() if word else ""))
    is_json = re.match(rb'\s*(\[\s*)?\{\s*["}]', start)
    if is_json or {".json", ".jsonl", ".ndjson"} & set(map(str.lower, path.suffixes[-2:])):
        from mlrun.data.table.records import json_chunks

        _refuse(path, reading, "JSON", "separator", "header", "sheet")
        return json_chunks(file, bool(is_json and is_json[1]), reading)
    _refuse(path, reading, "a text file", "sheet")
    return Delimited(file, start, reading).chunks()


def _refuse(path: Path, reading: Reading, form: str, *keys: str) -> None:
    for key in keys:
        if getattr(reading, key) is not None and not reading.shared:
            raise InputError(f"data.{key} does nothing, since {path} is {form}. Remove it.")
