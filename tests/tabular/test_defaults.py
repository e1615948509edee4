"""Which defaults lie under a table's config."""

from pathlib import Path

import pytest

from mlrun.config.schema import load_config
from mlrun.training.settings import TrainerSettings

TABLE = ["data=table", "data.path=a.csv", "data.target=y"]


@pytest.mark.parametrize(
    ("overrides", "model", "optimizer", "lr"),
    [
        (TABLE, "tabular", "adamw", 0.03),
        ([*TABLE, "model.hidden=[16]", "optimizer.lr=0.5"], "tabular", "adamw", 0.5),
        ([*TABLE, "optimizer=sgd"], "tabular", "sgd", 1e-3),
        ([*TABLE, "~optimizer.lr"], "tabular", "adamw", 1e-3),
        ([*TABLE, "model=mlp"], "mlp", "adam", 1e-3),
        (["model=tabular"], "tabular", "adamw", 0.03),
        ([], "mlp", "adam", 1e-3),
    ],
)
def test_the_optimizer_follows_the_model_unless_it_is_set(project, overrides, model, optimizer, lr):
    config = load_config(None, overrides)[0]
    assert (config.model.name, config.optimizer.name, config.optimizer.lr) == (model, optimizer, lr)
    assert bool(getattr(config.data, "detect", ())) == (model == "tabular" and "data=table" in overrides)
    Path("printed.yaml").write_text(config.to_yaml())
    assert load_config("printed.yaml")[0] == config


@pytest.mark.parametrize("model", ["model: mlp", "model: {name: mlp}", "defaults: [{model: mlp}, _self_]"])
def test_a_file_that_names_the_mlp_keeps_its_defaults(project, model):
    Path("my.yaml").write_text(f"{model}\ndata: {{name: table, path: a.csv, target: y}}\n")
    config = load_config("my.yaml")[0]
    assert (config.model.name, config.optimizer.name, config.data.detect) == ("mlp", "adam", ())


def test_the_average_and_the_patience_follow_the_run():
    def sized(rows=6_400, validates=True, **keys):
        trainer = TrainerSettings(**keys).sized_for_tabular(rows, validates)
        assert trainer.sized_for_tabular(rows, validates) == trainer  # as a resume finds it
        return trainer.ema_decay, trainer.early_stop_patience

    assert sized() == (1 - 1 / 80, 16)
    assert sized(max_steps=20)[0] == 0.75
    assert sized(max_steps=5)[0] == 0
    assert sized(validate_every_steps=10)[1] == 80
    assert sized(validates=False)[1] == 0
    assert sized(ema_decay=0.0, early_stop_patience=0) == (0, 0)
