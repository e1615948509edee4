"""Files whose columns have names and types of their own: Parquet, and JSON with an object for each row."""

import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from mlrun.data.decoding import TextFile
from mlrun.data.table.chunk import MAX_ROW_BYTES, Cells, Chunk, Reading, check_size
from mlrun.data.table.header import distinct_names
from mlrun.errors import InputError

MAX_PARQUET_BYTES = 2**34  # unpacked
MAX_JSON_LIST_BYTES = 2**30
_VIEWS = {pa.string_view().id: pa.string(), pa.binary_view().id: pa.binary()}
_PERIODS: dict[str, Any] = {"D": (1, "D"), "M": (1, "M"), "Q": (3, "M"), "A": (1, "Y"), "Y": (1, "Y")}
# Not pyarrow's reader, which respells labels and refuses a column that mixes numbers with text.
_DECODER = json.JSONDecoder(parse_float=str, parse_int=str, parse_constant=str)


def parquet_chunks(path: Path, reading: Reading) -> Iterator[Chunk]:
    try:
        with path.open("rb") as stored, pyarrow.parquet.ParquetFile(stored, pre_buffer=False) as file:
            about, start = file.metadata, 0
            check_size(path, about.num_rows, about.num_columns)
            if sum(about.row_group(each).total_byte_size for each in range(about.num_row_groups)) > MAX_PARQUET_BYTES:
                raise InputError(f"{path} unpacks to more than the limit of {MAX_PARQUET_BYTES:,} bytes. Use a part.")
            for batch in file.iter_batches(max(256, 2**21 // max(about.num_columns, 1)), use_threads=False):
                batch.validate(full=True)
                places = range(start + 1, start + 1 + batch.num_rows)
                locate = functools.partial(_locate, "row", places)
                yield Chunk(
                    path, reading, _columns(path, batch), len(places), locate, "Parquet", reading.decimal or "."
                )
                start += batch.num_rows
    except (pa.ArrowException, OSError, UnicodeError) as error:
        raise InputError(f"{path} is a damaged Parquet file ({str(error).strip()}). Save or copy it again.") from error


def json_chunks(file: TextFile, is_list: bool, reading: Reading) -> Iterator[Chunk]:
    chunk = functools.partial(Chunk, file.path, reading, decimal=reading.decimal or ".", sparse=True)
    if is_list:
        records = _decode(file.path, 1, next(_whole_lines(file, MAX_JSON_LIST_BYTES, together=True)))
        locate = functools.partial(_locate, "item", range(1, len(records) + 1))
        yield chunk(_from_objects(file.path, records, locate), len(records), locate, "JSON")
        return
    before = 0
    for block in _whole_lines(file, MAX_ROW_BYTES):
        lines = block.splitlines()
        numbers = [number for number, line in enumerate(lines, before + 1) if line.strip()]
        locate = functools.partial(_locate, "line", numbers)
        records = [_decode(file.path, number, lines[number - before - 1]) for number in numbers]
        yield chunk(_from_objects(file.path, records, locate), len(numbers), locate, "JSON Lines")
        before += len(lines)


def _locate(noun: str, numbers: Sequence[int], row: int) -> str:
    return f"{noun} {numbers[row]}"


def _columns(path: Path, table: Any) -> dict[str, Cells]:
    """Flattens structs into columns named parent.child, and drops what pandas stores as its index."""
    table = pa.table(table)
    pandas_types = _pandas_types(table.schema)
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    names = distinct_names(str(path), [" ".join(name.split()) for name in table.column_names])
    return {
        name: _plain(cells, pandas_types.get(stored, ""))
        for name, stored, cells in zip(names, table.column_names, table.columns, strict=True)
        if not name.startswith("__index_level_")
    }


def _pandas_types(schema: pa.Schema) -> dict[str, str]:
    try:
        return {each["name"]: str(each["numpy_type"]) for each in schema.pandas_metadata["columns"]}
    except (TypeError, KeyError, ValueError):  # not written by pandas
        return {}


def _plain(cells: Cells, pandas_type: str) -> Cells:
    """The cells in a type that all of pyarrow's kernels take, and pandas' periods as the dates that they begin on."""
    if period := re.fullmatch(r"period\[(D|M|Q-DEC|[AY]-DEC)\]", pandas_type):
        counts = cells.cast(pa.int64())
        starts = counts.fill_null(0).to_numpy() * np.timedelta64(*_PERIODS[period[1][0]]) + np.datetime64("1970")
        return pa.array(starts.astype("datetime64[s]"), mask=np.asarray(counts.is_null()))
    if pa.types.is_dictionary(cells.type):
        return cells.cast(cells.type.value_type)
    return cells.cast(_VIEWS[cells.type.id]) if cells.type.id in _VIEWS else cells


def _whole_lines(file: TextFile, limit: int, together: bool = False) -> Iterator[bytes]:
    rest = bytearray()
    for block in file.blocks():
        rest += block
        end = 0 if together else rest.rfind(b"\n") + 1 or rest.rfind(b"\r", 0, -1) + 1
        if len(rest) - end > limit:
            raise InputError(f"{file.path} has a JSON value above the limit of {limit:,} bytes. Write a row per line.")
        if end:
            yield bytes(rest[:end])
            del rest[:end]
    yield bytes(rest)


def _decode(path: Path, line: int, text: bytes) -> Any:
    try:
        return _DECODER.decode(text.decode())
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        raise InputError(
            f"{path}, line {line}: this is not valid JSON ({getattr(error, 'msg', 'it is nested too deeply')}). "
            "Write one whole object on each line."
        ) from None


def _from_objects(path: Path, records: list[Any], locate: Callable[[int], str]) -> dict[str, Cells]:
    rows = []
    for row, record in enumerate(records):
        if not isinstance(record, dict):
            raise InputError(f'{path}, {locate(row)}: a row must be an object, such as {{"size": 1}}. Correct it.')
        rows.append(dict(_flat(record)))
    names = dict.fromkeys(name for row in rows for name in row)
    check_size(path, len(rows), len(names))
    return {name: _cells([row.get(name) for row in rows]) for name in names}


def _flat(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict) and len(prefix) < 200:
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield _utf8(" ".join(f"{prefix}{key}".split())), value


def _cells(values: list[Any]) -> Cells:
    if any(isinstance(value, list | dict) for value in values):
        return pa.nulls(len(values), pa.list_(pa.null()))  # refused by its type, unless the column is ignored
    texts = (value if value is None or isinstance(value, str) else str(value).lower() for value in values)
    return pa.array([text and _utf8(text) for text in texts], pa.string())


def _utf8(text: str) -> str:
    """Replaces half of a surrogate pair, which JSON can spell but UTF-8 cannot."""
    return text if text.isascii() else text.encode(errors="replace").decode()
