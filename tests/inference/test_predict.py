import csv
import io
import json
import shutil
import sys

import numpy as np
import openpyxl
import pyarrow.parquet as pq
import pytest
from PIL import Image

import mlrun
from support import saved


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def by_hand(run, rows):
    """The MLP's outputs, from data.json and the checkpoint alone."""
    columns = json.loads((run.dir / "data.json").read_text())["preprocessing"]["columns"]

    def limited(value, column):
        lowest, low, high, highest = column["limits"]
        return min(max(value, low), high) if lowest <= value <= highest else column["mean"]

    x = [
        [
            (limited(row[each["name"]], each) - each["mean"]) / each["std"]
            for each in columns
            if each["kind"] == "number"
        ]
        + [row[each["name"]] == label for each in columns for label in each.get("categories", ())]
        for row in rows
    ]
    w = {name.removeprefix("model/head."): array for name, array in saved(run.dir, "best").items()}
    return np.maximum(np.array(x) @ w["0.weight"].T + w["0.bias"], 0) @ w["2.weight"].T + w["2.bias"]


ROWS = [{"height": 18.0, "mass": 2100.0, "soil": "clay"}, {"height": 10.0, "mass": 1500.0, "soil": "peat"}]


def test_a_moved_run_predicts_without_labels_or_data_and_with_an_unseen_category(plants, cli, project):
    run = plants()
    odds = np.exp(by_hand(run, ROWS))
    shutil.move(run.dir, project / "moved")
    (project / "plants.csv").unlink()
    (project / "a=b.csv").write_text("soil;note;MASS;id;height\nclay;x;2100;007;18,0\npeat;y;1500;008;10,0\n")
    result = cli("predict", "moved", "a=b.csv", "--keep", "id")
    found = rows_of(result.stdout)
    assert list(found[0]) == ["id", "prediction", "p_fern", "p_ivy", "p_moss"]
    assert [(row["id"], row["prediction"]) for row in found] == [("007", "moss"), ("008", "fern")]
    shares = [[float(cell) for cell in list(row.values())[2:]] for row in found]
    np.testing.assert_allclose(shares, odds / odds.sum(1, keepdims=True), atol=1e-6)
    assert "'soil' has a category that training did not use in 1 row, such as 'peat'" in result.stderr
    cli("predict", "moved", "a=b.csv", "--out", "p.parquet")
    model = mlrun.load("moved")
    assert pq.read_table("p.parquet")["prediction"].to_pylist() == model.predict(ROWS).tolist() == ["moss", "fern"]
    np.testing.assert_allclose(model.predict_proba({k: [r[k] for r in ROWS] for k in ROWS[0]}), shares, atol=1e-6)


def test_line_ends_change_no_digit_and_an_empty_cell_is_noted(plants, cli, project):
    plants()
    text = (project / "plants.csv").read_text() + "090,,1500,clay,fern\n"
    (project / "one.csv").write_text(text)
    (project / "other.csv").write_bytes(text.rstrip().replace("\n", "\r").encode())
    one, other = (cli("predict", "latest", name, "--keep", "id") for name in ("one.csv", "other.csv"))
    assert one.stdout == other.stdout
    assert "'height' has no value in 1 row" in one.stderr


def test_regression_is_in_the_targets_units(plants):
    run = plants(target="mass")
    rows = [{"height": 18.0, "soil": "clay", "species": "moss"}]
    scale = json.loads((run.dir / "data.json").read_text())["preprocessing"]["target"]
    predicted = mlrun.load(run).predict(rows)
    np.testing.assert_allclose(predicted, by_hand(run, rows)[:, 0] * scale["std"] + scale["mean"], rtol=1e-6)
    assert 1900 < predicted[0] < 2300


def test_a_lone_logit_gives_both_probabilities(plants):
    run = plants("loss=bce", "data.keep=soil", labels=("no", "yes"))
    yes = 1 / (1 + np.exp(-by_hand(run, ROWS)))
    np.testing.assert_allclose(mlrun.load(run).predict_proba(ROWS), np.hstack([1 - yes, yes]), atol=1e-6)


def test_several_targets_get_a_column_each(plants, cli):
    plants(target="[height,mass]")
    assert list(cli("predict", "latest", "plants.csv", "--json")[0]) == ["prediction_height", "prediction_mass"]


def test_a_long_file_keeps_its_order(plants, cli, project):
    plants()
    lines = (f"{n},{10 + 8 * (n % 7 == 0)},{1500 + 600 * (n % 7 == 0)},clay\n" for n in range(200_000))
    (project / "long.csv").write_text("id,height,mass,soil\n" + "".join(lines))
    assert cli("predict", "latest", "long.csv", "--keep", "id", "--out", "p.parquet", "--json")["rows"] == 200_000
    table = pq.read_table("p.parquet").to_pydict()
    assert table["id"] == list(map(str, range(200_000)))
    assert table["prediction"] == ["fern" if n % 7 else "moss" for n in range(200_000)]


def test_formulas_stay_text_in_csv_and_are_unchanged_elsewhere(plants, cli, project, terminal):
    plants(labels=("=1+1", "[red]", "<script>"))
    (project / "new.csv").write_text("@id,height,mass,soil\n=2+2,10,1500,clay\n-5,14,1800,sand\n")
    cli("predict", "latest", "new.csv", "--keep", "@id", "--out", "p.csv")
    found = rows_of((project / "p.csv").read_text())
    assert [(row["'@id"], row["prediction"]) for row in found] == [("'=2+2", "'=1+1"), ("-5", "[red]")]
    assert cli("predict", "latest", "new.csv", "--json")[0]["prediction"] == "=1+1"
    assert "p_[red]" in cli("predict", "latest", "new.csv").stdout


def test_bad_input_is_refused_and_nothing_is_lost(plants, cli, project):
    plants()
    cli("predict", "latest", "plants.csv", "--out", "p.csv")
    earlier = (project / "p.csv").read_text()
    (project / "short.csv").write_text("height,soil\n1,clay\n")
    (project / "word.csv").write_text("height,mass,soil\n1,2,clay\n1,heavy,clay\n")
    for arguments, message in [
        (["short.csv", "--out", "p.csv"], "no column 'mass'"),
        (["word.csv", "--out", "p.csv"], "line 3"),
        (["absent.csv"], "no file absent.csv"),
        (["plants.csv", "--out", "plants.csv"], "would be lost"),
        (["plants.csv", "--out", "p.ods"], ".csv, .xlsx, .parquet or .json"),
        (["plants.csv", "--keep", "idd"], "which --keep names"),
        (["plants.csv", "--prompt", "a"], "for a text model"),
        (["plants.csv", "seed=1"], "cannot be set"),
        ([], "Name the file"),
    ]:
        assert message in cli("predict", "latest", *arguments, status=2).stderr
    assert (project / "p.csv").read_text() == earlier


def test_arrays_and_shipped_images(cli, project):
    run = mlrun.train("digits_mlp", ["trainer.epochs=2"])
    with np.load(f"{mlrun.__path__[0]}/data/bundled/digits.npz") as stored:
        x, y = stored["images"], stored["labels"]
    np.save("x.npy", x)
    np.savez("d.npz", X=x.reshape(-1, 64), y=y)
    predicted = [row["prediction"] for row in cli("predict", "latest", "x.npy", "--json")]
    assert np.mean(predicted == y) > 0.9
    assert cli("eval", "latest", "d.npz", "--json")["metrics"]["test/accuracy"] == np.mean(predicted == y)
    model, state = mlrun.load(run), np.random.get_state()[1].copy()
    assert model.predict(x).tolist() == predicted
    assert (np.random.get_state()[1] == state).all()
    with pytest.raises(mlrun.InputError, match=r"x\[None\]"):
        model.predict(x[0])
    with pytest.raises(mlrun.InputError, match="row 1 "):
        model.predict(np.stack([x[0], x[0] * np.nan]))


def test_image_folders(cli, project):
    for name, level in (("dark", 30), ("light", 220)):
        (project / "pictures" / name).mkdir(parents=True)
        for n in range(10):
            Image.new("L", (8, 8), level + n).save(project / "pictures" / name / f"{n}.png")
    mlrun.train(None, ["data=images", "data.path=pictures", "model.hidden=[8]", "trainer.epochs=20"])
    found = cli("predict", "latest", "pictures", "--json")
    assert len(found) == 20
    assert all(row["file"].split("/")[1] == row["prediction"] for row in found)
    assert cli("eval", "latest", "pictures", "--json")["metrics"]["test/accuracy"] == 1
    assert "not in a class's folder" in cli("eval", "latest", "pictures/dark", status=2).stderr


@pytest.mark.parametrize("unit", ["chars", "bytes"])
def test_a_text_model_continues_a_prompt(cli, project, unit):
    (project / "t.txt").write_text("abcdé" * 400)
    small = ["data.context=8", "model.width=16", "model.layers=1", "trainer.max_steps=80", f"data.unit={unit}"]
    run = mlrun.train("text_gpt", ["data.path=t.txt", *small])
    found = cli("predict", "latest", "--prompt", "ab", "--length", 24, "--temperature", 0, "--json")
    assert found["prediction"].startswith("cdéab" * 4)
    model = mlrun.load(run)
    assert model.generate("ab", temperature=9) == model.generate("ab", temperature=9) != model.generate("ab", 200, 9, 1)
    assert cli("eval", "latest", "t.txt", "--json")["metrics"]["test/accuracy"] > 0.95


def test_the_runs_own_copy_of_the_code_is_used(cli, project, monkeypatch):
    cli("init")
    run = mlrun.train("config.yaml", ["trainer.epochs=1"])
    x = np.arange(128).reshape(2, 8, 8) % 16
    before = mlrun.load(run).outputs(x)
    (project / "model.py").write_text("raise RuntimeError('edited')")
    monkeypatch.setitem(sys.modules, "model", sys)
    np.testing.assert_array_equal(mlrun.load(run).outputs(x), before)
    assert cli("eval", "latest", "--json")["metrics"]["val/loss"] == run.best["metrics"]["val/loss"]
    assert sys.modules["model"] is sys


def test_a_workbook_has_numbers_as_numbers_and_text_as_text(plants, cli, project):
    plants()
    rows = rows_of((project / "plants.csv").read_text())[:3]
    notes = ["=1+1", "{=SUM(A1)}", "http://example.com"]
    with (project / "new.csv").open("w") as file:
        writer = csv.DictWriter(file, [*rows[0], "note"])
        writer.writeheader()
        writer.writerows(row | {"note": note} for row, note in zip(rows, notes, strict=True))
    expected = cli("predict", "latest", "new.csv", "--keep", "note", "--json")
    for _ in range(2):  # the second replaces the first
        cli("predict", "latest", "new.csv", "--keep", "note", "--out", "p.xlsx")
    book = openpyxl.load_workbook(project / "p.xlsx")
    names, *values = book.active.values
    assert [dict(zip(names, row, strict=True)) for row in values] == [pytest.approx(row) for row in expected]
    assert {(cell.data_type, cell.hyperlink) for cell in book.active["A"]} == {("s", None)}

    book.create_sheet("mine")
    book.save(project / "p.xlsx")
    assert "would be lost" in cli("predict", "latest", "new.csv", "--out", "p.xlsx", status=2).stderr
    text = (project / "new.csv").read_text()
    (project / "long.csv").write_text(text.replace("=1+1", "a" * 40_000))
    assert "32,767" in cli("predict", "latest", "long.csv", "--keep", "note", "--out", "q.xlsx", status=2).stderr
    assert not (project / "q.xlsx").exists()
