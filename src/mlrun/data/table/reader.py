"""Reading a table of any format, which its content tells, whole or a Chunk at a time."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path

from mlrun.data.decoding import TextFile
from mlrun.data.decoding import reading as reading_file
from mlrun.data.table.chunk import Chunk, Reading, check_size, joined
from mlrun.data.table.delimited import Delimited
from mlrun.data.table.rows import has_layout, may_have_groups, resolve_groups, without_notes
from mlrun.errors import InputError


def read_table(path: Path, reading: Reading) -> Chunk:
    chunks, rows = [], 0
    for chunk, _ in _parts(path, reading):
        chunks.append(chunk)
        rows += chunk.rows
        check_size(path, rows, len(chunk.columns))
    return resolve_groups(joined(chunks))


def read_chunks(path: Path, reading: Reading) -> Iterator[Chunk]:
    """The rows of `read_table` in flat memory, unless the table has group labels or totals, which need all its rows."""
    done = 0
    for chunk, last in _parts(path, reading):
        if last and not done:
            yield resolve_groups(chunk)
        elif may_have_groups(chunk, first=not done, last=last):
            table = read_table(path, reading)
            yield from (table.slice(start, chunk.rows) for start in range(done, table.rows, chunk.rows))
            return
        else:
            done += chunk.rows
            yield chunk


def _parts(path: Path, reading: Reading) -> Iterator[tuple[Chunk, bool]]:
    """At least one Chunk, each with rows but without notes, and whether it is the last."""
    held, absent = list[Chunk](), set(reading.expected)
    for chunk in _by_format(path, reading):
        if chunk.rows:
            held.append(chunk)
            absent = {name for name in absent if chunk.find(name) is None}
        # A short last chunk is joined to the one before, so that what stands under the table is seen whole.
        if len(held) > (2 if has_layout(chunk) else 1) and (ready := without_notes(held.pop(0), last=False)).rows:
            yield ready, False
    last = without_notes(joined(held), last=True) if held else None
    if last is None or not last.rows:
        raise InputError(f"{path} has no rows of data. Export it again.")
    # JSON may lack a key in some chunks. One that the whole file lacks must be missed in the last.
    yield dataclasses.replace(last, sparse=last.sparse and not absent), True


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
