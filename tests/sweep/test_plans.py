"""Spaces, plans, and what is refused before any trial starts."""

import dataclasses
import json
import math
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st

from mlrun.config.schema import load_config
from mlrun.config.search import SearchPath
from mlrun.errors import InputError
from mlrun.launchers import Resources
from mlrun.launchers.snapshot import snapshot
from mlrun.settings import Origin
from mlrun.sweep import driver
from mlrun.sweep.configs import config_at, trial_config
from mlrun.sweep.leaderboard import ranked, winner
from mlrun.sweep.local.machine import divide, find_gpus
from mlrun.sweep.plan import read_plan
from mlrun.sweep.planning import make_plan
from mlrun.sweep.search import Sampler
from mlrun.sweep.spaces import read_space
from mlrun.sweep.state import SweepState, Trial


def plan_of(*arguments, conf="digits_mlp"):
    return make_plan(conf, arguments)[0]


def trials_of(plan):
    return [plan.settings(plan.planned_point(n // plan.repeats), n) for n in range(plan.trials)]


def configs_of(plan):
    return [config_at(plan, plan.planned_point(n // plan.repeats), n) for n in range(plan.trials)]


def values(text, key="vars.x"):
    axis = read_space(key, text, Origin(), SearchPath())
    return axis and [axis.value(index) for index in range(axis.count)]


def test_a_grid_is_hydras_in_hydras_order(project):
    spaces = ["vars.a=1,2.5,'p,q',null", "vars.b=range(9,2,-3)", "vars.c=choice([1,2],{k:v})", "vars.d=sort(3,1)"]
    parser = OverridesParser.create()
    (theirs,) = BasicSweeper.split_arguments(parser.parse_overrides(spaces), None)
    expected = [{each.key_or_group: each.value() for each in parser.parse_overrides(trial)} for trial in theirs]
    assert trials_of(plan_of(*spaces)) == expected


@given(st.integers(-50, 50), st.integers(1, 40), st.integers(1, 9))
def test_a_range_of_hundredths_has_no_rounding_and_stops_before_its_end(start, span, step):
    text = f"range({start / 100},{(start + span) / 100},{step / 100})"
    assert values(text) == [number / 100 for number in range(start, start + span, step)]


def test_text_that_hydra_cannot_read_is_taken_literally(project):
    odd = ["größe.csv", "数据 (1).csv", "a=b#c", "it's", "12e345"]
    assert values(",".join(odd)) == odd
    assert values("glob(adam*,exclude=adamw)", "optimizer") == ["adam"]
    assert sorted(values("shuffle(range(20))")) == list(range(20)) != values("shuffle(range(20))")
    Path("a,b.csv").touch()
    assert [values(text) for text in ("a,b.csv", "[1,2]", "'a,b'", "${oc.env:A,b}")] == [None] * 4


def test_a_file_holds_spaces_and_cases_and_the_command_line_wins(project):
    Path("conf/extra").mkdir(parents=True)
    for name in "ab":
        Path(f"conf/{name}.npz").touch()
        Path(f"conf/extra/{name}.yaml").write_text(f"# @package _global_\ntags: [{name}]")
    Path("conf/s.yaml").write_text("""
defaults: [{extra: a}]
data:
  name: arrays
  path: ???
trainer: {monitor: val/loss}
sweep:
  params:
    data.path: a.npz,b.npz
    optimizer: {lr: [1e-3, 1e-2]}
    model.dropout: interval(0, 1)
  cases:
    - optimizer: {name: sgd, momentum: 0.9}
    - optimizer: adamw
""")
    plan = plan_of("model.dropout=0.1", "extra=a,b", conf="conf/s.yaml")
    Path("plan.json").write_bytes(plan.encode())
    configs = configs_of(read_plan(project))
    assert len(configs) == 16
    for settings, config in zip(trials_of(plan), configs, strict=True):
        assert type(settings["optimizer.lr"]) is float
        typed = [f"{key}={'conf/' * (key == 'data.path')}{value}" for key, value in settings.items()]
        assert config == load_config("conf/s.yaml", [*typed, "model.dropout=0.1", "~sweep"])[0]


@pytest.mark.parametrize(
    "damage",
    [
        {"points": 0},
        {"points": 10**6},
        {"sampler": "other"},
        {"launcher": {}},
        {"layout": {"devices": None}},
        {"search": {}},
        {"code": {"roots": 1}},
        {"compositions": {"[]": {}}},
        {"axes": [{"key": "a", "kind": "choice", "values": []}]},
        {"axes": [{"key": "a", "kind": "range", "values": [0, 1, "3"]}]},
        {"repeated": [{"key": "seed", "kind": "interval", "values": [0.0, 1.0]}]},
    ],
    ids=str,
)
def test_a_damaged_plan_is_named(project, damage):
    plan = plan_of("seed=0,1")
    Path("plan.json").write_bytes(plan.encode())
    assert read_plan(project).encode() == plan.encode()
    Path("plan.json").write_text(json.dumps(json.loads(plan.encode()) | damage))
    with pytest.raises(InputError, match=r"plan\.json is missing or damaged"):
        read_plan(project)


def test_random_points_follow_their_spaces_and_more_keep_the_first(project):
    spaces = ["vars.a=tag(log,interval(1e-4,1))", "vars.b=int(interval(1,3))", "vars.c=range(1000000000000)"]
    drawn = trials_of(plan_of(*spaces, "sweep.sampler=random", "sweep.trials=400"))
    assert statistics.quantiles([math.log10(each["vars.a"]) for each in drawn]) == pytest.approx([-3, -2, -1], abs=0.3)
    assert [[each["vars.b"] for each in drawn].count(b) for b in (1, 2, 3)] == pytest.approx([133] * 3, abs=30)
    assert trials_of(plan_of(*spaces, "sweep.sampler=random", "sweep.trials=5")) == drawn[:5]
    assert trials_of(plan_of(*spaces, "sweep.sampler=random", "sweep.trials=5", "sweep.seed=1")) != drawn[:5]
    whole = trials_of(plan_of("vars.a=range(6)", "seed=0,1", "sweep.sampler=random", "sweep.trials=6"))
    assert sorted(tuple(each.values()) for each in whole) == [(a, seed) for a in range(6) for seed in (0, 1)]


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_tpe_closes_in_on_the_best_and_leaves_what_fails(project, mode, sign):
    state = SweepState(project, plan_of("vars.x=interval(0,10)", "sweep.trials=40"))
    state.mode, sampler, tried = mode, Sampler(state), []
    for index in range(40):
        tried += sampler.propose(index)
        state.trials[index] = Trial("failed") if tried[-1] > 6 else Trial("completed", value=sign * abs(tried[-1] - 3))
    assert statistics.median(abs(x - 3) for x in tried[20:]) < 1.25  # chance would give 2.5
    assert sum(x > 6 for x in tried[20:]) <= 4  # and 8


def test_rival_proposals_agree_on_one_point(project):
    plan = plan_of("vars.x=interval(0,10)", "sweep.trials=2")
    with ThreadPoolExecutor(8) as threads:
        points = set(threads.map(lambda x: SweepState(project, plan).propose(0, (x,)), range(32)))
    assert points == {SweepState(project, plan).point(0)}


def test_a_lucky_seed_does_not_win(project):
    state = SweepState(project, plan_of("vars.x=a,b,c", "seed=0,1"))
    results = [0.1, 0.9, 0.4, 0.4, 0.01, None]
    state.trials = [Trial("completed", value=value) if value else Trial("failed") for value in results]
    assert [row.overrides["vars.x"] for row in ranked(state)] == ["b", "a", "c"]
    assert winner(ranked(state)).mean == 0.4


def test_cores_and_gpus_are_divided_among_workers(project, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    plan = plan_of("seed=0,1")
    assert [share.threads for share in divide(plan, 100, 8, [])] == [1] * 8
    assert [share.threads for share in divide(plan, 3, 8, [])] == [2] * 3
    assert len(divide(plan_of("seed=0,1", "engine.threads=4"), 100, 8, [])) == 2
    assert trial_config(plan, (), 0, project, 2).engine.keys == {"threads": 2}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    plan = dataclasses.replace(plan, layout=Resources(devices=2))
    shares = [share.environment() for share in divide(plan, 100, 8, find_gpus())]
    assert [(each["CUDA_VISIBLE_DEVICES"], each["OMP_NUM_THREADS"]) for each in shares] == [("4,5", "2"), ("6,7", "2")]


def test_a_snapshot_takes_source_and_never_data_runs_or_environments(project):
    kept = ["net.py", "pkg/deep/part.py", "conf/a.yaml"]
    for name in [*kept, "d.csv", "pkg/words.txt", "out/x.py", "old/run.json", "old/a.py", "e/pyvenv.cfg", "e/a.py"]:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    code = {"roots": [str(project)], "files": {"net.py": "net.py"}}

    def taken(*globs):
        files = snapshot(code, globs, project / "out")
        return {name.removeprefix("code/") for name in files}

    assert taken() == set(kept)
    assert taken("pkg/**/*.txt") == {"net.py", "pkg/words.txt"}
    with pytest.raises(InputError, match="matches no file"):
        taken("pgk/*")
    with Path("d.csv").open("wb") as file:
        file.truncate(60 * 2**20)
    with pytest.raises(InputError, match="50 MB"):
        taken("*")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("optimizer.lr=0.1", "nothing to sweep"),
        ("optimizer.lr=0.1,-1", r"t0001 \(optimizer.lr=-1\): optimizer.lr must be"),
        ("optimizer.rl=1,2", "optimizer.rl is not a setting"),
        ("optimizer=adam,sdg", "Did you mean 'sgd'"),
        ("optimizer=sgd,adam optimizer.nesterov=false", "t0001.*not a setting of adam"),
        ("model.dropout=interval(0,2) sweep.trials=3", "model.dropout must be"),
        ("optimizer.lr=interval(5,1)", "lower one first"),
        ("optimizer.lr=interval(1)", "cannot be read as a space"),
        ("optimizer.lr=tag(log,interval(0,1))", "no logarithm"),
        ("optimizer.lr=tag(lag,interval(1,2))", "only tag is log"),
        ("optimizer.lr=interval(1,2)", "sweep.trials must say"),
        ("optimizer.lr=interval(1,2) sweep.sampler=grid", "grid cannot cover"),
        ("optimizer.lr=1,2 sweep.trials=3", "more than the 2 settings"),
        ("optimizer.lr=1,2,", "empty value"),
        ("optimizer.lr=1e-3,0.001", "same value twice"),
        ("optimizer.lr=0.1,0.10", "same value twice"),
        ("scheduler=null,cosine", "is a section, so it cannot be null"),
        ("optimizer.lr=1,2 optimizer.lr=3", "given twice"),
        ("seed=range(5,1)", "has no values"),
        ("seed=shuffle()", "has no values"),
        ("sweep.cases=1,2", "list of sections"),
        ("sweep.cases=a,b", "list of sections"),
        pytest.param(f"seed=0,1 trainer.init_from={'n' * 300}", "There is no run", id="long name"),
        pytest.param(f"seed=0,{'x' * 5000}", r"^.{50,400}$", id="long value"),
        ("seed=range(1,5,0)", "step other than 0"),
        ("seed=int(interval(0,9))", "never searched"),
        ("seed=0,1,2 sweep.trials=2", "never searched"),
        ("seed=range(1000000000000)", "limit is 10,000"),
        ("vars.a=range(100) vars.b=range(101)", "10,100 trials"),
        ("trainer.monitor=val/loss,val/accuracy", "same for every trial"),
        ("launcher.workers=1,2", "same for every trial"),
        ("seed=0,1 trainer.monitor=test/accuracy", "does not log"),
        ("seed=0,1 sweep.pruner=median data.val_fraction=0", "needs a validation split"),
        ("seed=0,1 sweep.prunner=median", "Did you mean 'pruner'"),
        ("seed=0,1 sweep.stack=true", "auto or false"),
        ("seed=0,1 sweep.cases=[{seed:3}]", "both in sweep.cases and outside"),
        ("seed=0,1 data=arrays data.path=gone.npz", "does not exist"),
        ("seed=0,1 model._target_=nowhere.Net", "no nowhere.py"),
        ("seed=0,1 launcher.partition=gpu", "Add launcher=slurm"),
        ("seed=0,1 launcher=slurm launcher.sbatch.comment='a\nid'", "line break"),
        ("seed=0,1 launcher=slurm launcher.sbatch.time=5", "Use launcher.timeout_min"),
        ("seed=0,1 launcher=slurm launcher.snapshot=[../x]", "start at the project"),
    ],
)
def test_a_bad_sweep_is_refused_before_any_folder_exists(project, arguments, message):
    with pytest.raises(InputError, match=message):
        driver.start_sweep(*make_plan("digits_mlp", arguments.split(" ")), "", driver.SweepObserver())
    assert not list(project.iterdir())


def test_slurm_without_sbatch_is_refused(project, monkeypatch):
    monkeypatch.setenv("PATH", str(project))
    plan, config = make_plan("digits_mlp", ["seed=0,1", "launcher=slurm"])
    with pytest.raises(InputError, match="no sbatch here"):
        config.launcher.check(plan.layout, project)


@pytest.mark.parametrize("key", ["seed", "startup_trials", "warmup_validations", "reduction_factor"])
def test_a_search_setting_on_a_plain_grid_is_refused(project, key):
    with pytest.raises(InputError, match=f"sweep.{key} does nothing"):
        plan_of("optimizer.lr=1e-3,1e-2", f"sweep.{key}=4")
