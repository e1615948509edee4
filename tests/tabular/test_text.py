"""Columns of free text."""

import itertools
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import mlrun
from mlrun.data.table.chunk import Chunk, Reading
from mlrun.data.table.text import Vocabulary, _terms, fit_text, is_free_text

SMALL = ["model.hidden=[8]", "model.members=2", "trainer.batch_size=32", "trainer.epochs=6"]
FILLER = "the a parcel came on monday and it was quite well packed for such price we ordered again later"


def chunk(cells):
    return Chunk(Path("t.csv"), Reading(), {"note": pa.array(cells, pa.string())}, len(cells), str, "")


def reviews(rows=200):
    generator, liked = np.random.default_rng(0), np.arange(rows) % 2 == 0
    verdicts = [generator.choice(["Superb", "lovely"] if each else ["AWFUL", "broken"]) for each in liked]
    notes = [" ".join([*generator.choice(FILLER.split(), 5), f"{verdict}!"]) for verdict in verdicts]
    return {"note": notes, "y": np.where(liked, "good", "bad").tolist()}


def plain_terms(cell):
    words = cell.split()
    padded = f" {' '.join(words)} "
    runs = {("run", padded[start : start + 4]) for start in range(len(padded) - 3)}
    return {(word,) for word in words} | {("pair", *pair) for pair in itertools.pairwise(words)} | runs


@given(st.lists(st.text("abé ", max_size=12), min_size=1, max_size=6))
@example([""])
def test_cells_share_hashes_exactly_where_they_share_terms(cells):
    owners, hashes = _terms(cells)
    found, plain = [set(hashes[owners == row]) for row in range(len(cells))], list(map(plain_terms, cells))
    assert [[len(one & other) for one in found] for other in found] == [[len(a & b) for a in plain] for b in plain]


def test_hashes_never_change_since_stored_runs_hold_them():
    assert _terms(["Hi 你"])[1].tolist() == [1983619009, 2020525915, 2928246120, 3543365721, 4057075281, 4236541332]


def test_inputs_are_tf_idf_of_the_terms_that_repeat_in_training():
    cells = [cell.lower().replace("!", "") for cell in reviews(40)["note"]] + [""]
    vocabulary = Vocabulary(fit_text(chunk(cells), "note", np.arange(30)))
    x = np.zeros((41, vocabulary.size))
    vocabulary.write(vocabulary.numbered(chunk(cells)), x)
    counts = Counter(term for cell in cells[:30] for term in plain_terms(cell))
    weights = {term: np.log(31 / (1 + count)) + 1 for term, count in counts.items() if count > 1}
    plain = np.array(
        [[weight * (term in each) for term, weight in weights.items()] for each in map(plain_terms, cells)]
    )
    plain[:40] /= np.linalg.norm(plain[:40], axis=1, keepdims=True)
    np.testing.assert_allclose(x @ x.T, plain @ plain.T)


@pytest.mark.parametrize(
    ("cells", "is_text"),
    [
        (reviews(40)["note"], True),
        (["这个商品" + chr(0x4E00 + row) + "很好用" for row in range(40)], True),
        ([f"the order no. {row}" for row in range(40)], False),
        ([f"{row * 7919:x}-ab-cd-{row * 31:x}" for row in range(40)], False),
        ([f"{row % 28 + 1} March {1990 + row} 10:00 PM" for row in range(40)], False),
        (["neither agree nor disagree", "agree very much"] * 20, False),
    ],
)
def test_which_columns_are_free_text(cells, is_text):
    assert is_free_text(chunk(cells), "note") == is_text


def test_text_is_found_and_learned_and_bears_new_spellings(train):
    model = mlrun.load(train(reviews(), *SMALL, "trainer.epochs=30"))
    notes = ["the parcel was superb", "It came BROKEN.", "superbly packed", "awfully packed", "", "🙂 " * 50_000]
    assert model.predict({"note": notes}).tolist()[:4] == ["good", "bad", "good", "bad"]


def test_another_model_reads_text_only_when_asked(train, caplog):
    columns = reviews(60) | {"size": np.random.default_rng(0).normal(size=60)}
    for asked, kinds in (([], ["number"]), (["data.text=note"], ["text", "number"])):
        run = train(columns, "model=mlp", "trainer.epochs=1", *asked)
        fitted = json.loads((run.dir / "data.json").read_text())["preprocessing"]["columns"]
        assert [column["kind"] for column in fitted] == kinds
    assert caplog.text.count("data.text reads its words") == 1


def test_copies_of_a_text_stay_on_one_side_of_the_split(train):
    columns = {name: cells + cells[:30] for name, cells in reviews(100).items()}
    run = train(columns, *SMALL, "trainer.epochs=1")
    assert json.loads((run.dir / "data.json").read_text())["split"]["by"] != "rows"
