import gzip
from pathlib import Path

import numpy as np
import pytest

import mlrun
from data.tables import assert_same_data, whole, write
from mlrun.autograd import Tensor
from mlrun.data import text
from mlrun.data.dataset import DataRequest
from mlrun.data.keys import Key
from mlrun.data.text import Text
from mlrun.errors import InputError
from mlrun.models.gpt import GPT

pytestmark = pytest.mark.usefixtures("project")

POEM = "".join(f"Ligne {number}: le café est prêt.\n" for number in range(40))
ALL_DIFFERENT = "".join(map(chr, range(0x4E00, 0x4E00 + 199)))


def load(content, **keys):
    return Text(path=str(write(content, "text.txt")), **{"context": 8, **keys}).load(DataRequest("float32"))


@pytest.mark.parametrize("unit", ["bytes", "chars"])
def test_targets_are_the_next_unit(unit):
    data = load(POEM, unit=unit, val_fraction=0)
    x, y = ([data.classes[token] for token in whole(data)[name].ravel()] for name in "xy")
    expected = list(POEM.encode() if unit == "bytes" else POEM)
    assert len(x) >= len(expected) - 8
    assert (x, y) == (expected[: len(x)], expected[1 : len(x) + 1])
    np.testing.assert_array_equal(text.tokens(POEM, data.preprocessing)[:8], whole(data)["x"][0])
    np.testing.assert_array_equal(data.splits["train"].targets(), whole(data)["y"])


@pytest.mark.parametrize("unit", ["bytes", "chars"])
@pytest.mark.parametrize(
    "saved",
    [
        *(POEM.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        POEM.replace("\n", "\r\n"),
        POEM.replace("é", "e\u0301"),
        gzip.compress(POEM.encode()),
    ],
    ids=["bom", "utf-16", "cp1252", "crlf", "decomposed", "gzip"],
)
def test_however_it_was_saved(saved, unit):
    assert_same_data(load(saved, unit=unit), load(POEM, unit=unit))


def test_a_folder_is_its_text_files_in_order(caplog):
    Path("book/more").mkdir(parents=True)
    lines = POEM.splitlines(keepends=True)
    for name, part in {"2.txt": lines[:10], "10.md": lines[10:20], "more/1.txt": lines[20:]}.items():
        write("".join(part).rstrip(), f"book/{name}")
    for name in ("cover.png", ".DS_Store"):
        write(bytes(range(256)), f"book/{name}")
    assert_same_data(Text(path="book", context=8).load(DataRequest("float32")), load(POEM))
    assert "left out what is not text: cover.png." in caplog.text


@pytest.mark.parametrize("fold", range(3))
def test_training_never_sees_the_held_out_passage(fold):
    data = load(ALL_DIFFERENT, unit="chars", folds=3, fold=fold)
    assert not whole(data, "val")["x"].any()  # all unknown, since the vocabulary is the training text's
    train, starts = data.splits["train"], set()
    for step in range(30):
        for window in train.take(np.arange(len(train)), Key(0, "train", step, 0))["y"]:
            passage = "".join(data.classes[token] for token in window)
            assert passage in ALL_DIFFERENT + "\n"
            starts.add(passage[0])
    assert len(starts) > 5 * len(train)


def test_cutting_a_batch_moves_no_window():
    train, rows = load(POEM).splits["train"], np.arange(10)
    np.testing.assert_array_equal(
        train.take(rows, Key(1, "train", 4, 0))["x"][3:], train.take(rows[3:], Key(1, "train", 4, 3))["x"]
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "has no text"), ("short " * 9, "the val text has 6 bytes"), (bytes(range(256)), "not a text file")],
    ids=["empty", "short", "binary"],
)
def test_unusable_text(content, message):
    with pytest.raises(InputError, match=message):
        load(content)


def test_too_much_text(monkeypatch):
    monkeypatch.setattr(text, "MAX_TEXT_BYTES", 100)
    with pytest.raises(InputError, match="more than the limit"):
        load(POEM)


def test_no_position_sees_a_later_one():
    model, x = GPT(width=8, heads=2).build([6], 5), np.array([[0, 1, 2, 3, 4, 0], [0, 1, 2, 0, 4, 0]])
    first, second = model(Tensor(x)).data
    assert np.isclose(first, second, atol=1e-6).all(1).tolist() == [True] * 3 + [False] * 3


def test_gpt_says_that_it_needs_text():
    with pytest.raises(InputError, match="Use data=text"):
        mlrun.train("digits_mlp", ["model=gpt"])


@pytest.mark.parametrize(
    "overrides",
    [
        ["data.context=16", "model.layers=1", "trainer.batch_size=32", "trainer.max_steps=400"],
        pytest.param([], marks=pytest.mark.long),
    ],
)
def test_text_gpt_beats_a_bigram_model_on_held_out_text(overrides):
    run = mlrun.train("text_gpt", [*overrides, "trainer.max_val_batches=null"])
    data = Text(unit="chars", context=16 if overrides else 64).load(DataRequest("float32"))
    train, val, counts = whole(data), whole(data, "val"), np.zeros((len(data.classes),) * 2)
    np.add.at(counts, (train["x"], train["y"]), 1)
    chances = ((counts + extra) / (counts + extra).sum(1, keepdims=True) for extra in (1, 0.1, 0.01))
    bigram = min(np.exp(-np.log(each[val["x"], val["y"]]).mean()) for each in chances)
    print(f"perplexity: text_gpt {run.metrics['val/perplexity']:.2f}, bigram {bigram:.2f}")
    assert run.metrics["val/perplexity"] < 0.8 * bigram
