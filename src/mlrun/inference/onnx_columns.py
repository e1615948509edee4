"""A table's preprocessing as ONNX nodes, from an input for each column to the model's `x`."""

import logging
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pyarrow as pa
from onnx import helper

from mlrun.checks.progress import quietly
from mlrun.data.listing import shown, some
from mlrun.data.table.chunk import Chunk, Reading
from mlrun.data.table.kinds import read_values
from mlrun.data.table.numbers import FALSE, TRUE
from mlrun.data.table.preprocessor import CYCLES, FAR, Preprocessor
from mlrun.errors import InputError
from mlrun.inference.ensemble import Ensemble
from mlrun.tasks.portable.onnx_graph import Builder

log = logging.getLogger(__name__)

Column = Mapping[str, Any]
# ONNX cannot parse a date or a time, so each comes as seconds, which float32 would round by minutes.
TYPES = {"number": "float32", "date": "float64", "time": "float64", "boolean": "string", "category": "string"}
_ELEMENTS = {"float32": onnx.TensorProto.FLOAT, "float64": onnx.TensorProto.DOUBLE, "string": onnx.TensorProto.STRING}
_IN_SECONDS = {"date": "datetime64[s]", "time": "timedelta64[s]"}
_MOST_SECONDS = 5e10  # keeps a made-up date within the years that Python has
_COARSE = 1e-3  # of a column's spread
_WIDEST_CODE = 12  # digits, with leading zeros


def raw_columns(model: Ensemble) -> dict[str, Column]:
    """Those that any member takes, by name. Refuses text, since ONNX cannot hash it."""
    if model.first.data_kind != "table":
        raise InputError(f"--raw takes a table's columns, and {model.first.run.id} was not trained on one. Remove it.")
    every = [column for member in model.members for column in member.preprocessing["columns"]]
    columns = {column["name"]: column for column in reversed(every)}
    columns = {name: columns[name] for name in dict.fromkeys(column["name"] for column in every)}
    if texts := [shown(name) for name, column in columns.items() if column["kind"] not in TYPES]:
        raise InputError(
            f"ONNX cannot read the free text in {some(texts, 20)}. Train again with such a column in data.ignore, or "
            "serve this model with `mlrun predict` or mlrun.load."
        )
    for name, column in columns.items():
        if column["kind"] == "number" and np.spacing(np.float32(abs(column["mean"]))) > _COARSE * column["std"]:
            message = "The values of %s lie so close together that float32 rounds them, which moves the predictions. "
            log.warning(message + "Subtract a constant from the column, and train again.", shown(name))
    return columns


def declared(column: Column) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(column["name"], _ELEMENTS[TYPES[column["kind"]]], ["rows"])


def prepared(b: Builder, preprocessing: Mapping[str, Any]) -> str:
    """`x`, as Preprocessor makes it."""
    columns, preprocessor = preprocessing["columns"], Preprocessor(preprocessing)
    spans, parts, places = preprocessor.spans, [], []
    if scaled := [column for column in columns if column["kind"] != "category"]:
        values, missing = _scaled(b, scaled, preprocessor.reading)
        flagged = [place for place, column in enumerate(scaled) if column["flag_missing"]]
        parts += [values, b("Gather", b.cast(missing, "float32"), b.sizes(flagged), axis=1)] if flagged else [values]
        starts = [spans[column["name"]].start for column in scaled]
        places += [*starts, *(starts[place] + 1 for place in flagged)]
    for column in columns:
        span = spans[column["name"]]
        if cycles := column.get("cycles"):
            parts.append(_waves(b, column))
            places += range(span.stop - 2 * len(cycles), span.stop)
        if column["kind"] == "category":
            parts.append(_one_hot(b, column, preprocessing))
            places += range(span.start, span.stop)
    return b("Gather", b("Concat", *parts, axis=1), b.sizes(np.argsort(places).tolist()), axis=1)


def _scaled(b: Builder, columns: Sequence[Column], reading: Reading) -> tuple[str, str]:
    """All the numbers side by side, and whether each is missing. The arithmetic is in float64, as mlrun's is."""
    cells = [_truth(b, each, reading) if each["kind"] == "boolean" else each["name"] for each in columns]
    values = b("Concat", *(b("Unsqueeze", b.cast(each, "float64"), b.sizes([1])) for each in cells), axis=1)
    given = b.cast(values, "float32")
    missing = b("IsNaN", given)
    for mark in reading.missing_numbers:
        are_numbers = b.constant([column["kind"] == "number" for column in columns], "bool")
        missing = b("Or", missing, b("And", b("Equal", given, b.constant(mark)), are_numbers))
    unlimited = [-np.inf, -np.inf, np.inf, np.inf]
    limits = np.array([column.get("limits", unlimited) for column in columns]).T
    lowest, low, high, highest = (b.constant(each, "float64") for each in limits)
    mean, std = (b.constant([column[key] for column in columns], "float64") for key in ("mean", "std"))
    unusable = b("Or", missing, b("Or", b("Less", values, lowest), b("Greater", values, highest)))
    values = b("Where", unusable, mean, b("Min", b("Max", values, low), high))
    scaled = b.cast(b("Div", b("Sub", values, mean), std), "float32")
    return b("Clip", scaled, b.constant(-FAR), b.constant(FAR)), missing


def _waves(b: Builder, column: Column) -> str:
    """The sine and cosine of each cycle in turn. Only the angle is rounded to float32, in which runtimes have both."""
    periods = np.repeat([CYCLES[cycle] for cycle in column["cycles"]], 2)
    phases = b("Mod", b("Unsqueeze", column["name"], b.sizes([1])), b.constant(periods, "float64"), fmod=1)
    angles = b.cast(b("Mul", phases, b.constant(2 * np.pi / periods, "float64")), "float32")
    waves = b("Where", b.constant(np.arange(len(periods)) % 2, "bool"), b("Cos", angles), b("Sin", angles))
    return b("Where", b("IsNaN", angles), b.constant(0), waves)


def _truth(b: Builder, column: Column, reading: Reading) -> str:
    words = _spellings([*TRUE, *FALSE, "0", "1"], endings=("",))
    values = read_values(_chunk(column, words, reading), column)
    return _looked_up(b, column, words, values_floats=values.tolist(), default_float=np.nan)


def _one_hot(b: Builder, column: Column, preprocessing: Mapping[str, Any]) -> str:
    """mlrun itself says what each likely spelling counts as, so the file cannot come to another answer for it."""
    alone = Preprocessor({**preprocessing, "columns": [column]})
    known, reading = column["categories"], alone.reading
    marks = [*reading.missing, *(reading.missing_marks if column.get("codes") else ())]
    padded = (label.zfill(width) for label in known if column.get("codes") for width in range(_WIDEST_CODE + 1))
    labels = _spellings([*known, *marks, "NaN"], endings=("", ".")) + [each for each in padded if each.isdecimal()]
    labels = list(dict.fromkeys(labels))
    with quietly():
        codes = alone.compact([_chunk(column, labels, reading)])["codes"][:, 0]
    spelt = [label for label, code in zip(labels, codes, strict=True) if code >= 0]
    code = _looked_up(b, column, spelt, values_int64s=codes[codes >= 0].tolist(), default_int64=-1)
    return b.cast(b("Equal", b("Unsqueeze", code, b.sizes([1])), b.sizes(range(len(known)))), "float32")


def _spellings(labels: Iterable[str], endings: Sequence[str]) -> list[str]:
    """ONNX folds case only in a locale that the machine may lack, and cannot trim, so the variants are listed."""
    found = []
    for label in labels:
        stem = label.removesuffix(".0")
        numbers = [stem, f"{stem}.0"] if stem.removeprefix("-").isdecimal() else []
        cases = [label, label.lower(), label.upper(), label.title(), label.capitalize(), label.rstrip(".")]
        found += [*cases, *numbers, unicodedata.normalize("NFD", label), f" {label}", f"{label} ", f" {label} "]
        found += [label + ending for ending in endings]
    return list(dict.fromkeys(found))


def _looked_up(b: Builder, column: Column, keys: Sequence[str], **values: Any) -> str:
    return b("LabelEncoder", column["name"], domain="ai.onnx.ml", keys_strings=keys, **values)


def _chunk(column: Column, cells: Sequence[str], reading: Reading) -> Chunk:
    return Chunk(Path("--raw"), reading, {column["name"]: pa.array(cells, pa.string())}, len(cells), str, "spellings")


def sample_table(columns: Mapping[str, Column], rows: int) -> dict[str, np.ndarray]:
    """Made-up inputs to check a file with. Some cells are missing, far out of range or of no known category."""
    generator, table = np.random.default_rng(rows), {}
    for name, column in columns.items():
        if TYPES[column["kind"]] != "string":
            spreads = generator.choice([np.nan, 10, 1000, 1], rows, p=[0.1, 0.02, 0.02, 0.86])
            values = column["mean"] + column["std"] * spreads * generator.normal(size=rows)
            if column["kind"] in _IN_SECONDS:
                values = values.clip(-_MOST_SECONDS, _MOST_SECONDS).round()
            table[name] = values.astype(TYPES[column["kind"]])
        else:
            cells = ["yes", "No", ""] if column["kind"] == "boolean" else [*column["categories"], "", "never seen"]
            table[name] = np.array(cells, object)[generator.integers(len(cells), size=rows)]
    return table


def as_table(inputs: Mapping[str, np.ndarray], columns: Mapping[str, Column]) -> dict[str, np.ndarray]:
    """The file's inputs as `predict` takes them, where seconds are dates and times."""
    return {name: cells.astype(_IN_SECONDS.get(columns[name]["kind"], cells.dtype)) for name, cells in inputs.items()}
