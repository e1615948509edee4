"""Whatever is in a config or an override, it is refused briefly, or gives a config that means the same once saved."""

import json
from pathlib import Path

import pytest

import mlrun
from mlrun.config.files import CONF_DIR
from mlrun.config.interpolation import leaves
from mlrun.config.schema import load_config
from mlrun.sweep.planning import make_plan
from properties.fuzzing import ODD_VALUES, altered, assert_survives, damaged, rounds

TEXT = """# @package _global_
vars: {width: &width 8, base: &base {a: 1}, more: {<<: *base, 2: "b\\u00e9"}}
model:
  _target_: own.Net
  sizes: [*width, '${vars.width}']
  outputs: ${data:num_outputs}
  note: |
    two
    lines
optimizer: {name: adamw, lr: 1e-3, groups: [{ndim: 1, weight_decay: 0}]}
data: {name: table, path: '${oc.env:HOME}/a.csv', target: y}
metrics: [accuracy, {_target_: own.errors}]
trackers: [tensorboard]
launcher: {name: slurm, setup: ['echo ${oc.env:HOME}'], sbatch: {comment: a}}
"""
PIECES = [*"[]{}:,&*!|>'\"%@`#?-\t\n\\$ ", "${", "${.}", "${..a}", "<<: ", "---\n", "? ", "!!set ", "\\U", "\\ud800"]
PIECES += ["\x85", "\u2028", "\ufeff", "\ue000run:dir\ue001", "???", "9" * 5000, "1e999", ".nan", "\ndefaults: ", "²"]
NAMES = [
    "adam",
    "sgd",
    "slurm",
    "table",
    "torch",
    "popxl",
    "auto",
    "digits_mlp",
    "_self_",
    "wide",
    "a.b",
    "\0",
    "n" * 300,
]
REFERENCES = ["${seed}", "${vars}", "${model}", "${run:dir}", "${oc.env:HOME}", "${oc.decode:'[1,a]'}", "???", "${.}"]
VALUES = [*ODD_VALUES, *NAMES, *REFERENCES, *({"name": name} for name in ("adam", None, [], {})), {"_target_": 1}]
VALUES += [[{"model": "wide"}], [{"model": None}], [{"model": ["wide"]}], [{1: 2}], [{"override a": "${b}"}], ["/"]]
EXPERIMENTS = sorted(path.stem for path in (CONF_DIR / "experiment").iterdir())


def check(conf, overrides=()):
    text = load_config(conf, overrides)[0].to_yaml()
    Path("saved.yaml").write_text(text)
    try:
        again = load_config("saved.yaml")[0].to_yaml()
    except mlrun.InputError as error:
        raise AssertionError(f"The saved config is refused: {error}") from None
    assert again == text, set(again.splitlines()) ^ set(text.splitlines())


@pytest.fixture
def trees(project):
    Path("my.yaml").write_text(TEXT)
    Path("model").mkdir()
    Path("model/wide.yaml").write_text("name: mlp")
    engines = [load_config(None, [f"engine={name}", "data=text"]) for name in ("torch", "popxl")]
    return [config.tree() for config, _ in (*map(load_config, ["my.yaml"] * 5 + EXPERIMENTS), *engines)]


@rounds(300, 40_000)
def test_a_damaged_file(project, rounds):
    def attempt(draw):
        Path("my.yaml").write_bytes(damaged(TEXT.encode(), draw, [piece.encode() for piece in PIECES]))
        check("my.yaml")

    assert_survives(rounds, attempt)


@rounds(100, 10_000)
def test_a_wrong_value_in_any_place(trees, rounds):
    def attempt(draw):
        extra = {draw.choice(["defaults", "experiment", "environment", "model", "engine"]): draw.choice(VALUES)}
        tree = altered(draw.choice(trees), draw, VALUES) | (extra if draw.random() < 0.2 else {})
        Path("my.yaml").write_text(json.dumps(tree))
        header = draw.choice(["", "# @package _global_\n", "# @package a.b\n"])
        Path("model/wide.yaml").write_text(
            header + json.dumps(altered({"name": "mlp", "model": {}} | extra, draw, VALUES))
        )
        check("my.yaml", draw.choice([[], [], ["model=wide"]]))

    assert_survives(rounds, attempt)


def argument(draw, keys):
    words = [*PIECES, *NAMES, *REFERENCES, *"01.(),=", "null", "[1,2]", "{a:1}", "{1:a}", "\udcff", "inf", "nan"]
    words += ["range(", "choice(", "interval(", "tag(log,", "glob(", "sort(", "shuffle(", "int(", "float(", "1,2)", ")"]
    parts = draw.choice(keys).split(".")
    key = ".".join(parts[: draw.randint(1, len(parts))] + draw.choices(["0", "a", "name", "²"], k=draw.random() < 0.15))
    value = "".join(draw.choices(words, k=draw.choice((1, 1, 2, 3, 5))))
    return draw.choice([f"{key}={value}"] * 8 + [f"~{key}", f"+{key}={value}", f"~{value}", f"{value}=1"])


@rounds(200, 20_000)
def test_any_overrides(trees, rounds):
    keys = [key for tree in trees for key, _ in leaves(tree)] + ["experiment", "defaults", "vars.a", "tags"] * 20

    def attempt(draw):
        check(draw.choice(["my.yaml", "digits_mlp"]), [argument(draw, keys) for _ in range(draw.randint(1, 2))])

    assert_survives(rounds, attempt)


@rounds(100, 10_000)
def test_any_sweep_arguments(trees, rounds):
    keys = [key for tree in trees for key, _ in leaves(tree)] + ["vars.a", "sweep.cases", "sweep.params.seed"] * 100
    assert_survives(rounds, lambda draw: make_plan("digits_mlp", ["optimizer.lr=1,2", argument(draw, keys)]))
