import numpy as np
import pytest

import mlrun

FAR = "lies far from the training inputs"
SOURCE = """
import numpy as np

def load(path, how):
    stored = np.load(path)
    x, y = stored["x"], stored["y"]
    x = {"standard": (x - x.mean(0)) / (x.std(0) + 1e-6), "unit": x / 255, "same": x, "pooled": (x - 0.45) / 0.25}[how]
    return {"train": (x[:400], y[:400]), "val": (x[400:], y[400:])}
"""
DRAWS = {
    "measures": lambda generator, rows: generator.normal([5, 300, 0.2], [1, 40, 0.05], (rows, 3)),
    "centred": lambda generator, rows: generator.normal(0, 6, (rows, 3)),
    "pixels": lambda generator, rows: generator.uniform(0, 255, (rows, 4, 4)),
    "fractions": lambda generator, rows: generator.beta(2, 2, (rows, 3, 4, 4)),
    "skewed": lambda generator, rows: generator.lognormal(0, 1.5, (rows, 40)),
    "flags": lambda generator, rows: 1.0 * (generator.random((rows, 200)) < 0.003),
}


@pytest.fixture
def train(project):
    (project / "rows.py").write_text(SOURCE)

    def on(kind, how):
        generator = np.random.default_rng(0)
        for name, rows in {"raw": 500, "new": 300, "few": 25, "one": 1}.items():
            np.savez(f"{name}.npz", x=DRAWS[kind](generator, rows), y=np.arange(rows) % 2)
        data = ["data._target_=rows.load", "data.path=raw.npz", f"data.how={how}"]
        return mlrun.train(None, [*data, "model.hidden=[2]", "trainer.max_steps=1"]).id

    return on


@pytest.mark.parametrize(
    ("kind", "how"), [("measures", "standard"), ("centred", "standard"), ("pixels", "unit"), ("fractions", "pooled")]
)
def test_inputs_that_skip_the_users_scaling_are_called_out(train, cli, caplog, kind, how):
    run = train(kind, how)
    (note,) = cli("eval", run, "new.npz", "--json")["notes"]
    assert FAR in note
    assert "rows.load" in note
    assert FAR in cli("predict", run, "new.npz").stderr
    mlrun.load(run).predict(np.load("new.npz")["x"])
    assert FAR in caplog.text


@pytest.mark.parametrize("kind", DRAWS)
def test_new_rows_like_the_training_rows_pass(train, cli, kind):
    run = train(kind, "same")
    for file in ("new.npz", "few.npz", "one.npz"):
        assert FAR not in cli("predict", run, file).stderr


def test_one_wild_row_and_one_scaled_picture_are_called_out(train, cli):
    run, x = train("measures", "same"), np.load("new.npz")["x"]
    x[7, 2] = 999
    np.save("wild.npy", x)
    assert "column 2 of x runs from" in cli("predict", run, "wild.npy").stderr
    np.save("dim.npy", np.random.default_rng(0).random((1, 8, 8)) / 16)
    assert "unscaled pixels" in cli("predict", mlrun.train("digits_mlp", ["trainer.max_steps=1"]).id, "dim.npy").stderr
