"""Composing and checking configs."""

import dataclasses
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlrun
from mlrun.config.compose import Composition, compose
from mlrun.config.files import CONF_DIR
from mlrun.config.options import OPTIONS
from mlrun.config.schema import check_config, load_config
from mlrun.sweep.planning import make_plan

CLEAN = "# Größe\nseed: 3\noptimizer:\n  name: sgd\n  lr: 1e-3\ntags: [é]\n"


def load(conf=None, *overrides):
    return load_config(conf and str(conf), overrides)[0]


@pytest.fixture
def write(project):
    def write(text, name="my.yaml"):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return name

    return write


@pytest.mark.parametrize("path", sorted((CONF_DIR / "experiment").iterdir()), ids=lambda path: path.stem)
def test_a_shipped_experiment_survives_being_saved(write, path):
    config = load(path.stem)
    assert load(write(config.to_yaml())) == config


def test_every_option_has_its_file():
    for group, options in OPTIONS.items():
        assert {path.stem for path in (CONF_DIR / group).iterdir()} - {"auto"} == options.keys() - {"auto"}


def test_an_exponent_is_a_float_everywhere(write):
    own = "model: {_target_: a.b, rate: 1e-3, name: '1e-3'}\noptimizer: {lr: 1e-3}"
    config = load(write(load(write(own), "model.decay=1e-8", "optimizer.eps=1E-3").to_yaml()))
    assert (config.optimizer.lr, config.optimizer.eps) == (0.001, 0.001)
    assert config.model.keys == {"_target_": "a.b", "rate": 0.001, "name": "1e-3", "decay": 1e-8}
    for conf, typed in ((None, ["vars.a=1e-3,1e-2"]), (write("sweep: {params: {vars.a: [1e-3, 1e-2]}}"), [])):
        assert make_plan(conf, typed)[1].vars == {"a": 0.001}


@pytest.mark.parametrize("text", ["010", "12e345", "1e3", "1.10", "no", "1:30", "2024-01-02", "true"])
def test_text_stays_as_typed_where_text_is_wanted(write, text):
    for config in (load(None, f"run_id={text}"), load(write(f"run_id: {text}"))):
        assert config.run_id == load(write(config.to_yaml())).run_id == text


@pytest.mark.parametrize(
    "name", ["a=b", "a,b", "a b", "#a", "a (1)", "~a", "été", "数据", "[a]", "it's", "a\\b", "1e3"]
)
def test_paths_are_taken_literally(project, write, name):
    conf = write("trainer: {max_steps: 1}", f"{name}/{name}.yaml")
    np.savez(project / name / f"{name}.npz", x_train=np.eye(4), y_train=np.arange(4) % 2)
    run = mlrun.train(conf, ["data=arrays", f"data.path={name}/{name}.npz", f"runs_dir={name}"])
    assert run.dir.parent == project / name
    assert load(run.dir / "config.yaml").data.path == str(project / name / f"{name}.npz")
    quoted = name.replace("'", "''")
    in_a_file = write(f"data: {{name: arrays, path: '{quoted}.npz'}}", f"{name}/in a file.yml")
    plan = make_plan(conf, ["data=arrays", f"data.path={name}/{name}.npz", "seed=0,1"])
    assert load(in_a_file).data == plan[1].data == load(run.dir / "config.yaml").data
    assert plan[0].trials == 2


def test_a_name_that_is_not_utf_8_survives_being_saved(write):
    texts = {"name": "caf\udce9", "typed": r"\uDCE9", "both": "\udce9\\uDC"}
    assert load(write(dataclasses.replace(load(), vars=texts).to_yaml())).vars == texts


def test_a_relative_path_starts_at_the_file_that_has_it(project, write):
    conf = write("data: {name: arrays, path: d.npz}\nruns_dir: ~/elsewhere", "sub/my.yaml")
    assert load(conf).data.path == str(project / "sub/d.npz")
    assert load(conf).runs_dir == str(project.home() / "elsewhere")
    assert load(conf, "data.path=d.npz").data.path == str(project / "d.npz")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_loads_however_it_was_saved(write, encoding, newline):
    assert load(write(CLEAN.replace("\n", newline).encode(encoding), "saved.yml")) == load(write(CLEAN))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nsead: 1", r"my.yaml, line 2: sead is not a setting. Did you mean 'seed'"),
        ("optimizer:\n  name: adam\n  momentum: 0.9", r"line 3: optimizer.momentum is not a setting of adam"),
        ("trainer:\n\tepochs: 1", r"line 2: .*tab.*Use spaces"),
        ("seed: 1\nseed: 2", r"line 2: 'seed' is set twice"),
        ("seed: true", r"seed must be a whole number .*, not True"),
        ("seed: 1.5", r"seed must be a whole number .*, not 1.5"),
        ("optimizer: {lr: .nan}", r"optimizer.lr must be a number at least 0, not nan"),
        ("optimizer: {betas: [0.9]}", r"optimizer.betas must be a list of 2"),
        ("sweep: {stack: 0}", r"sweep.stack must be auto or false, not 0"),
        ("dtype: flaot64", r"Did you mean 'float64'"),
        ("seed: abc", r"line 1: seed must be a whole number"),
        ("trainer: {epochs: 0}", r"trainer.epochs must be a whole number at least 1"),
        ("trainer: {max_epochs: 3}", r"Use trainer.epochs"),
        ("model: {hidden: [8, true]}", r"model.hidden.1 must be a whole number"),
        ("optimizer: adan", r"line 1: optimizer has no option 'adan'. Did you mean 'adam'"),
        ("optimizer: {name: sgd, nesterov: true}", r"optimizer.nesterov needs a momentum"),
        ("data: arrays", r"data.path is missing"),
        ("metrics: [acuracy]", r"Did you mean 'accuracy'"),
        ("\n", "my.yaml is empty"),
        ("seed:\xa01\ntags: []", "line 1: it has a no-break space"),
        ("engine: {devices: 0}", "engine.devices must be a whole number"),
        ("seed:1", r"a space after each colon"),
        ("model: [mlp", r"line 1: not valid YAML"),
        ("seed: !!python/name:os.sep", r"tag .* is not supported"),
        ("seed: ${vars.none}", r"seed cannot be resolved"),
        ("seed: ???", r"must be given"),
        ("run_id: ../up", r"run_id must be a folder's name"),
        ("vars: {a: '${vars.b}', b: '${vars.a}'}", r"refers to itself"),
        ('run_id: "\\ud800"', r"line 1: not valid YAML .*invalid Unicode character"),
        ("defaults: [{a: '${.}'}]", r"defaults list cannot be followed"),
        ("defaults: [nothing]", r"defaults list cannot be followed"),
        ("experiment: digits_mpl", r"Did you mean 'digits_mlp'"),
    ],
)
def test_a_fault_is_named_with_its_line_and_fix(write, text, message):
    with pytest.raises(mlrun.InputError, match=message):
        load(write(text))


def test_a_number_may_come_in_quotes_or_from_the_environment(write, monkeypatch):
    monkeypatch.setenv("SEED", "7")
    config = load(write("seed: ${oc.env:SEED}\noptimizer: {lr: '1e-2'}"))
    assert (config.seed, config.optimizer.lr) == (7, 0.01)


def test_swapping_a_group_drops_the_old_options_keys(write):
    conf = write("optimizer: {name: sgd, lr: 0.5, momentum: 0.9}")
    assert load(conf, "optimizer=adam").optimizer == load().optimizer
    assert load(conf, "optimizer.lr=2", "optimizer.name=adam").optimizer.lr == 2
    assert load(conf, "optimizer=sgd").optimizer.momentum == 0.9


def test_a_defaults_list_extends_an_experiment_and_finds_groups_beside_the_file(write):
    write("\ufeff# @package _global_\ntrainer: {epochs: 3}", "conf/length/short.yaml")
    write("# @package _global_\ntrainer: {epochs: 99}", "conf/length/long.yml")
    write("defaults: [mlp]\nhidden: [512]", "conf/model/wide.yaml")
    entries = "[digits_mlp, {length: short}, {override /optimizer: sgd}, {model: wide}, _self_]"
    conf = write(f"defaults: {entries}\noptimizer: {{momentum: 0.5}}", "conf/digits_mlp.yaml")
    config = load(conf)
    assert (config.trainer.batch_size, config.trainer.epochs, config.model.hidden) == (32, 3, (512,))
    assert (config.optimizer.name, config.optimizer.lr, config.optimizer.momentum) == ("sgd", 1e-3, 0.5)
    changed = load(conf, "length=long", "model=mlp")
    assert (changed.trainer.epochs, changed.model.hidden) == (99, (128,))


def test_a_key_is_removed_only_if_it_has_the_value_that_is_named(write):
    conf = write("vars: {a: {b: 1, c: 2}}")
    assert load(conf, "~vars.a.b=1").vars == {"a": {"c": 2}}
    with pytest.raises(mlrun.InputError, match="is 1, not 2"):
        load(conf, "~vars.a.b=2")


def test_overrides_reach_lists_and_interpolations_follow_them(write):
    conf = write("vars: {width: 4}\nmodel: {hidden: ['${vars.width}', 2]}\nrun_id: w${vars.width}\nseed: 5")
    config = load(conf, "vars.width=9", "model.hidden.1=3", "+trainer.clip_norm=1", "~seed")
    assert (config.model.hidden, config.run_id, config.trainer.clip_norm, config.seed) == ((9, 3), "w9", 1, 0)


@given(
    st.text(st.characters(exclude_categories=["Cs", "Co"]) | st.sampled_from("${}\\'\" :#")).filter(
        lambda t: t != "???"
    )
)
def test_any_text_survives_being_saved(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "text.yaml"
    path.write_text(dataclasses.replace(load(), tags=(text,), vars={"a": text}).to_yaml())
    assert (load(path).tags, load(path).vars) == ((text,), {"a": text})


def test_whole_number_keys_stay_numbers_when_saved_and_in_a_sweeps_plan(write):
    conf = write("model: {_target_: a.b, names: {0: cat, '1': dog, on: x}}")
    composition = compose(conf, ["model.names.0=cow", "model.rates={2:0.5}"])
    config, planned = check_config(composition), json.loads(json.dumps(composition.to_json()))
    assert config.model.keys == {"_target_": "a.b", "names": {0: "cow", "1": "dog", "on": "x"}, "rates": {2: 0.5}}
    assert load(write(config.to_yaml())) == check_config(Composition.from_json(planned)) == config


def test_hydras_own_interpolations_work_and_the_callers_resolvers_are_left_alone(project, write):
    from omegaconf import OmegaConf

    conf = write("vars: {a: '${hydra:runtime.cwd}', b: '${now:%Y}'}\nmodel: {_target_: a.b, c: '${hydra:run.dir}/c'}")
    OmegaConf.register_new_resolver("data", lambda name: "theirs")
    try:
        config = load(conf)
        assert OmegaConf.create({"a": "${data:x}"}).a == "theirs"
    finally:
        OmegaConf.clear_resolver("data")
    assert (config.vars["a"], len(config.vars["b"])) == (str(project), 4)
    assert config.tree()["model"]["c"] == "${run:dir}/c"


def test_a_section_counts_as_given_only_if_the_user_set_it(write):
    assert load(write("optimizer: {name: adam}"), "seed=0").given == {"optimizer", "seed"}
    assert load("digits_mlp").given == set()


def test_an_edited_file_is_read_again(write):
    assert [load(write(f"seed: {seed}")).seed for seed in (1, 2)] == [1, 2]


def test_an_option_may_be_left_for_the_command_line_to_pick(write):
    conf = write("defaults:\n  - model: ???")
    assert load(conf, "model=cnn").model.name == "cnn"
    with pytest.raises(mlrun.InputError, match=r"model.name is \?\?\?, so it must be given"):
        load(conf)


def test_a_package_says_where_a_files_keys_go(write):
    assert load(write("# @package trainer\nepochs: 3")).trainer.epochs == 3
    for name in ("here", "there"):
        write(f"root: {name}", f"paths/{name}.yaml")
    conf = write("defaults: [{paths@vars.paths: here}]")
    assert load(conf, "paths@vars.paths=there").vars == {"paths": {"root": "there"}}
    with pytest.raises(mlrun.InputError, match="optimizer@vars is not a setting"):
        load(None, "optimizer@vars=sgd")
