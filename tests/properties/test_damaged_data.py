"""Whatever is in a data file, it is refused briefly, or gives batches of finite numbers."""

import gzip
import io
import itertools
import json
import struct
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from PIL import Image

from data.tables import NAMES, as_csv, as_xlsx, load, plants, whole, x_of
from mlrun.data.arrays import ArraysFile
from mlrun.data.dataset import DataRequest
from mlrun.data.idx import read_idx
from mlrun.data.images.decoding import decode, own_limits, read_header
from mlrun.data.table.preprocessor import Preprocessor
from mlrun.data.text import Text
from properties.fuzzing import assert_survives, damaged, rounds

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

CELLS = [
    *",;\t|\"' \r\n.-%$e\\{}[]:",
    '""',
    "\r\n",
    "sep=;\n",
    "NA",
    "inf",
    "1e999",
    "0x1",
    "1,234",
    "²",
    "٣",
    "\0",
    "\xa0",
]
CELLS += [
    "\ufeff",
    "\x1a",
    "\x0c",
    "\x85",
    "\u2028",
    "9" * 5000,
    "\nTotal,",
    "species",
    "31/02/2024",
    " 25:61",
    "İ",
    "null",
]
PIECES = [cell.encode() for cell in CELLS]
ROWS = plants(24)


def saved(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def objects():
    return [dict(zip(NAMES, row, strict=True)) for row in ROWS]


TABLES = {
    "csv": lambda: as_csv(ROWS).encode(),
    "short csv": lambda: as_csv([row[-2:] for row in ROWS[:6]], NAMES[-2:], quoting=1).encode(),
    "semicolons": lambda: ("A title\n\n" + as_csv(ROWS, delimiter=";").replace(".", ",")).encode("cp1252"),
    "utf-16": lambda: as_csv(ROWS, delimiter="\t", lineterminator="\r").encode("utf-16"),
    "json lines": lambda: "\n".join(json.dumps(row, default=str) for row in objects()).encode(),
    "json": lambda: json.dumps(objects(), default=str).encode(),
    "parquet": lambda: saved(lambda file: pyarrow.parquet.write_table(pa.Table.from_pylist(objects()), file)),
    "xlsx": lambda: as_xlsx(plants=[NAMES, *ROWS]),
}


def assert_usable(data):
    json.dumps(data.document(), allow_nan=False)
    assert data.fingerprint()
    assert all(np.isfinite(array).all() for split in data.splits for array in whole(data, split).values())


@rounds(25, 3_000)
@pytest.mark.parametrize("form", TABLES)
def test_a_table(project, form, rounds):
    content = TABLES[form]()
    fitted = Preprocessor(load(content).preprocessing)

    def attempt(draw):
        file = damaged(content, draw, PIECES)
        if draw.random() < 0.7:
            assert_usable(load(file if draw.random() < 0.95 else damaged(gzip.compress(content, mtime=0), draw)))
            return
        Path("new").write_bytes(file)
        for chunk in fitted.chunks(Path("new"), keep=["stems"], block_bytes=draw.choice([300, 2**20])):
            assert np.isfinite(x_of(fitted, chunk)).all()
            assert len(chunk.text("stems")) == chunk.rows

    assert_survives(rounds, attempt)


@rounds(25, 5_000)
def test_the_xml_within_a_whole_workbook(project, rounds):
    with zipfile.ZipFile(io.BytesIO(TABLES["xlsx"]())) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    pieces = [
        b"<",
        b'"',
        b"9999999",
        b"-1",
        b"1e999",
        b"</row>",
        b' t="s"',
        b' t="d"',
        b' t="e"',
        b"&#0;",
        b"ZZZZ",
        b"0",
    ]

    def attempt(draw):
        hit = draw.choice(["xl/worksheets/sheet1.xml"] * 20 + list(members))
        with zipfile.ZipFile("book", "w") as archive:
            for name, content in members.items():
                archive.writestr(name, damaged(content, draw, pieces) if name == hit else content)
        assert_usable(load(Path("book").read_bytes()))

    assert_survives(rounds, attempt)


def test_a_parquet_column_of_any_type(project):
    counts = pa.array([None, *range(1, 24)])
    text, small = counts.cast(pa.string()), counts.cast(pa.int32())
    kinds = [pa.uint64(), pa.bool_(), pa.decimal256(40, 2), pa.duration("ns"), pa.time64("ns"), pa.timestamp("ns")]
    kinds += [pa.timestamp("s", "Nowhere/Town"), pa.timestamp("ms", "+02:00"), pa.large_string()]
    columns = [*map(counts.cast, kinds), small.cast(pa.date32()), pa.array(np.arange(24, dtype="f2")), pa.nulls(24)]
    columns += [text.cast(pa.binary()), text.dictionary_encode(), counts.dictionary_encode()]
    columns += [pa.array([2**31 - 1 - n for n in range(24)], pa.date32()), pa.array([b"\xff" * 16] * 24, pa.uuid())]
    columns += [pa.array([[n] for n in range(24)]), pa.array([{"a": [n], "b": None} for n in range(24)])]
    columns += [text.cast(pa.string_view())] * (int(pa.__version__.partition(".")[0]) >= 21)  # which can first write it
    cases = itertools.product(columns, ["", "target", "categorical", "group_by", "time_by", "ignore"])

    def attempt(_):
        column, role = next(cases)
        table = pa.table({"odd": column, "x": np.arange(24.0) % 5, "species": ["a", "b"] * 12})
        content = saved(lambda file: pyarrow.parquet.write_table(table, file))
        assert_usable(load(content, **{role: "odd"} if role else {}))

    assert_survives(6 * len(columns), attempt)


@rounds(200, 100_000)
def test_an_idx_file(project, rounds):
    content = struct.pack(">HBB3I", 0, 8, 3, 2, 3, 4) + bytes(range(24))

    def attempt(draw):
        packed = gzip.compress(draw.choice([content, damaged(content, draw)]), mtime=0)
        Path("idx").write_bytes(draw.choice([damaged(content, draw), packed, damaged(packed, draw)]))
        assert read_idx(Path("idx")).size

    assert_survives(rounds, attempt)


@rounds(100, 20_000)
def test_arrays(project, rounds):
    x, kinds = np.arange(24.0).reshape(8, 3), ["f2", ">f8", "c8", "?", "u8", "i1", "U3", "S3", "M8[D]", "V4", "f4,f4"]

    def odd(array, draw):
        if draw.random() < 0.5:
            return array
        shape = draw.choice([array.shape, array.shape, (), (8,), (8, 1), (8, 0), (8, 2), (8, 2, 2)])
        values = np.resize(draw.choice([[0, 1], [-1, 1], [0, 2**62], [-(2**63), 2**63 - 1], [1]]), shape)
        with np.errstate(all="ignore"):
            return values.astype(draw.choice([*kinds, "i8", "f4"]))

    def attempt(draw):
        y = np.arange(8) % 2
        arrays = {"x_train": odd(x, draw), "y_train": odd(y, draw), "x_val": x, "y_val": odd(y, draw)}
        content = saved(lambda file: draw.choice([np.savez, np.savez_compressed])(file, **arrays))
        Path("d.npz").write_bytes(damaged(content, draw) if draw.random() < 0.3 else content)
        Path("x.npy").write_bytes(damaged(saved(lambda file: np.save(file, x)), draw, [b"(", b"-", b"9", b"O", b"'"]))
        np.save("y.npy", y)
        task = draw.choice([None, "classification", "regression"])
        assert_usable(ArraysFile(path=draw.choice(["d.npz", "d.npz", "x.npy"]), task=task).load(DataRequest("float32")))

    assert_survives(rounds, attempt)


@rounds(50, 10_000)
def test_text(project, rounds):
    def attempt(draw):
        content = ("Größe é\r\n" * 20).encode(draw.choice(["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"]))
        Path("text").write_bytes(damaged(content, draw, PIECES))
        encoding = draw.choice([None] * 9 + ["utf-16", "utf-7", "shift_jis", "unicode_escape", "idna", "punycode"])
        settings = Text(path="text", unit=draw.choice(["bytes", "chars"]), context=4, encoding=encoding)
        assert_usable(settings.load(DataRequest("float32")))

    assert_survives(rounds, attempt)


@rounds(100, 20_000)
def test_an_image(project, rounds):
    colours = Image.fromarray(np.arange(6 * 8 * 3, dtype=np.uint8).reshape(6, 8, 3))
    forms = {"PNG": "RGB P LA 1 I;16", "JPEG": "L CMYK", "GIF": "P", "TIFF": "RGBA F I", "BMP": "RGB", "WEBP": "RGB"}
    files = [
        saved(lambda file, form=form, mode=mode: colours.convert(mode).save(file, form))
        for form, modes in forms.items()
        for mode in modes.split()
    ]

    def attempt(draw):
        Path("image").write_bytes(damaged(draw.choice(files), draw))
        with own_limits():
            channels, height, width = read_header(Path("image")).shape
            if height * width < 10**6:
                assert decode(Path("image"), (channels, 4, 4)).shape == (channels, 4, 4)

    assert_survives(rounds, attempt)
