"""`mlrun export --raw`, against `mlrun predict` on the same table."""

import io
import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pandas as pd
import pytest

import mlrun

NET = "import torch\n\ndef net(shape, outputs):\n    return torch.nn.Linear(shape[0], outputs)\n"
TORCH = ["model._target_=net.net", "model.shape=${data:input_shape}", "model.outputs=${data:num_outputs}"]


@pytest.fixture
def orders(project):
    """Writes orders.csv, and new.csv with awkward cells. Returns a function that trains on them."""
    generator, rows = np.random.default_rng(0), 200
    table = pd.DataFrame(
        {
            "unit price": generator.lognormal(3, size=rows).round(2),
            "add_1": np.where(generator.random(rows) < 0.1, -999, generator.normal(size=rows).round(3)),
            "city": generator.choice(["Zürich", "new york", "Oslo", ""], rows),
            "gift": generator.choice(["yes", "no", ""], rows),
            "floor": generator.choice([1, 2, 3], rows),
            "size": generator.choice(["s", "m", "l"], rows),
            "stars": generator.choice([1, 5], rows),
            "late": generator.integers(2, size=rows),
            "lost": generator.integers(2, size=rows),
            "days": generator.normal(100, 20, rows).round(1),
            "km": generator.normal(5, 1, rows).round(1),
        }
    )
    table.to_csv("orders.csv", index=False)
    new = table[:40].astype({"floor": object})
    new.loc[:5, "unit price"] = [np.nan, 1e9, -1e9, 1.3 * table["unit price"].max(), 0, 1]
    new.loc[:7, "city"] = ["Lima", "OSLO", "New York", " Oslo", "Zu\u0308rich", "", "NA", "oslo"]
    new.loc[:3, "gift"], new.loc[:3, "floor"] = ["TRUE", "No", "NA", "1"], ["2.0", "7", "", "1"]
    new.loc[0, "add_1"] = np.nan
    new.to_csv("new.csv", index=False)

    def train(target, *overrides):
        ignored = [name for name in ("size", "stars", "late", "lost", "days", "km") if name not in target.split(",")]
        data = ["data=table", "data.path=orders.csv", f"data.target=[{target}]", f"data.ignore={ignored}"]
        read = ["data.categorical=floor", "data.missing=[-999]"]
        return mlrun.train(None, [*data, *read, "trainer.epochs=2", *overrides])

    return train


def served(path):
    """As a program would that has only the file."""
    session, cells = onnxruntime.InferenceSession(path), pd.read_csv("new.csv", dtype=str, keep_default_na=False)
    feed = {}
    for each in session.get_inputs():
        column = cells[each.name]
        if each.type == "tensor(double)":
            spans = pd.to_timedelta(column) if each.name == "at" else pd.to_datetime(column) - pd.Timestamp(0)
            feed[each.name] = spans.dt.total_seconds().to_numpy()
        else:
            is_text = each.type == "tensor(string)"
            feed[each.name] = column.to_numpy(object) if is_text else pd.to_numeric(column).to_numpy(np.float32)
        assert each.shape == ["rows"]
    return dict(zip((each.name for each in session.get_outputs()), session.run(None, feed), strict=True))


def assert_as_predict(cli, *options):
    cli("export", "latest", "--out", "model.onnx", "--raw", *options)
    onnx.checker.check_model(model := onnx.load("model.onnx"), full_check=True)
    used = {name for node in model.graph.node for name in node.input}
    assert {each.name for each in model.graph.initializer} <= used  # or onnxruntime warns as it loads
    table, found = pd.read_csv(io.StringIO(cli("predict", "latest", "new.csv", *options).stdout)), served("model.onnx")
    for name, values in found.items():
        kind, _, target = name.partition("_")
        start = {"prediction": "prediction", "probabilities": "p_", "quantiles": "q_"}[kind]
        ours = table[[each for each in table if each.startswith(start) and target in each]].to_numpy()
        values = values.transpose(0, 2, 1) if values.ndim == 3 else values
        if values.dtype.kind == "f":
            np.testing.assert_allclose(values.reshape(ours.shape), ours, rtol=1e-5, atol=1e-5)
        else:
            assert values.reshape(ours.shape).tolist() == ours.tolist()
    assert sum(each[0].size if each.ndim > 1 else 1 for each in found.values()) == table.shape[1]


@pytest.mark.parametrize(
    ("target", "settings", "options"),
    [
        ("size", ["model=tabular", "model.hidden=[8]"], []),
        ("size", ["model=mlp", "loss.class_weights=[1,2,3]", "dtype=float64"], []),
        ("stars", ["model=mlp", "loss=bce", "loss.class_weights=[1,2]", "data.positive=1"], ["--threshold", 0.49]),
        ("late,lost", ["model=mlp"], []),
        ("days", ["model=tabular", "model.hidden=[8]"], []),
        ("size,days,late", ["model=tabular", "model.hidden=[8]"], ["--threshold", 0.49]),
        ("days,km", ["model=mlp", "loss=quantile", "loss.quantiles=[0.1,0.7]"], []),
        pytest.param("size", TORCH, [], marks=pytest.mark.long),
    ],
)
def test_the_file_alone_gives_what_predict_does(orders, cli, target, settings, options):
    Path("net.py").write_text(NET)
    orders(target, *settings)
    assert_as_predict(cli, *options)
    inputs = json.loads(Path("model.onnx.json").read_text())["inputs"]
    texts = {name for name, each in inputs.items() if each["dtype"] == "string"}
    assert (texts, inputs.keys() - texts) == ({"city", "gift", "floor"}, {"unit price", "add_1"})
    assert cli("export", "latest", "--out", "plain.onnx", "--json")["difference"] < 1e-5


@pytest.mark.parametrize("model", ["mlp", "tabular"])
def test_dates_and_times_come_as_seconds(orders, cli, model):
    generator = np.random.default_rng(1)
    for path, years in (("orders.csv", 5), ("new.csv", 40)):
        table = pd.read_csv(path, dtype=str, keep_default_na=False)
        moments = pd.to_datetime(generator.integers(-years * 3e7, years * 3e7, (3, len(table))).ravel(), unit="s")
        sent, born, at = moments.astype(str).to_numpy().reshape(3, -1)
        table = table.assign(sent=sent, born=[each[:10] for each in born], at=[each[11:] for each in at])
        table.loc[3:9, ["born", "at"] if path == "orders.csv" else ["sent", "born", "at"]] = ""
        table.to_csv(path, index=False)
    orders("size", f"model={model}", "model.hidden=[8]", "data.time_by=null", "data.keep=[sent,born,at]")
    assert_as_predict(cli)
    described = json.loads(Path("model.onnx.json").read_text())
    cycles = {each["name"]: each["cycles"] for each in described["preprocessing"]["columns"] if each.get("cycles")}
    assert cycles.keys() == {"sent", "born", "at"}
    assert {described["inputs"][name]["dtype"] for name in cycles} == {"float64"}


def test_what_onnx_cannot_hold_is_refused_by_name(orders, cli):
    table, export = pd.read_csv("orders.csv"), ("export", "latest", "--raw", "--out")
    remarks = [f"parcel {size} came {days} days late" for size, days in zip(table.city, table.floor, strict=True)]
    table.assign(remark=remarks).to_csv("orders.csv", index=False)
    orders("size", "model=mlp", "data.text=remark")
    assert "free text in 'remark'" in cli(*export, "model.onnx", status=2).output
    assert "--out model.onnx" in cli(*export, "model.safetensors", status=2).output
    table.rename(columns={"city": "prediction"}).to_csv("orders.csv", index=False)
    orders("size", "model=mlp")
    assert "named 'prediction'" in cli(*export, "model.onnx", status=2).output
    mlrun.train("digits_mlp", ["trainer.max_steps=1"])
    assert "was not trained on one" in cli(*export, "model.onnx", status=2).output
    assert not list(Path().glob("model.*"))
