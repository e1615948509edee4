"""Reading a table of any format, which its content tells, whole or a Chunk at a time."""

import dataclasses
import logging
import re
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from mlrun.data.decoding import TextFile
from mlrun.data.decoding import reading as reading_file
from mlrun.data.table.chunk import Chunk, Reading, check_size, joined
from mlrun.data.table.delimited import Delimited
from mlrun.data.table.numbers import holds_numbers, is_number
from mlrun.errors import InputError

log = logging.getLogger(__name__)

_TOTALS = re.compile(r"((grand )?totals?|sum|summe|gesamt|totaal|totale|итого|合计|合計):?", re.IGNORECASE)


def read_table(path: Path, reading: Reading) -> Chunk:
    chunks, rows = [], 0
    for chunk in read_chunks(path, reading):
        chunks.append(chunk)
        rows += chunk.rows
        check_size(path, rows, len(chunk.columns))
    return joined(chunks)


def read_chunks(path: Path, reading: Reading) -> Iterator[Chunk]:
    """At least one, each with rows. JSON may lack a key in some, so the last is only given if the file had them all."""
    last, absent = None, set(reading.expected)
    for chunk in _by_format(path, reading):
        if chunk.rows:
            if last:
                yield last
            last, absent = chunk, {name for name in absent if chunk.find(name) is None}
    if last is None:
        raise InputError(f"{path} has no rows of data. Export it again.")
    yield dataclasses.replace(_without_totals(last), sparse=last.sparse and not absent)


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


def _without_totals(chunk: Chunk) -> Chunk:
    """A last row is one of totals if it begins with such a word, no other row does, and it has no other text."""
    last = {name: cells[-1] for name, cells in chunk.columns.items() if cells[-1].is_valid}
    if not all(holds_numbers(cell) or cell.type in (pa.string(), pa.large_string()) for cell in last.values()):
        return chunk
    cells = ((name, str(cell.as_py()).strip()) for name, cell in last.items())
    filled = [(name, cell) for name, cell in cells if cell]
    if chunk.rows < 3 or not filled or not _TOTALS.fullmatch(filled[0][1]):
        return chunk
    name, word = filled[0]
    repeated = pc.sum(pc.equal(pc.utf8_trim_whitespace(chunk.text(name)), word)).as_py() > 1
    if repeated or not all(is_number(cell.strip("%$€£ ")) for _, cell in filled[1:]):
        return chunk
    log.warning("%s, %s: left out this row of totals.", chunk.path, chunk.locate(chunk.rows - 1))
    return chunk.first(chunk.rows - 1)
