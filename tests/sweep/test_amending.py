"""Sweeps that gain trials, by more values or by `sweep.confirm`, and sweeps that go on in the background."""

import json
import statistics
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import mlrun
from mlrun.errors import InputError
from mlrun.runs.record import RunRecord
from mlrun.sweep.amending import amended
from mlrun.sweep.plan import read_plan, write_plan
from mlrun.sweep.planning import make_plan
from support import assert_same_run, logged_step, wait_until

ONE_WORKER = ["conf=lab.yaml", "launcher.workers=1", "sweep.stack=false", "run_id=s"]


def planned(folder, *arguments):
    """A sweep's plan and record, with no trial run."""
    conf = next((each.removeprefix("conf=") for each in arguments if each.startswith("conf=")), None)
    record = RunRecord.new(kind="sweep", command=" ".join(["mlrun sweep", *arguments]))
    (folder / "run.json").write_text(json.dumps(record.document()))
    return make_plan(conf, [each for each in arguments if not each.startswith("conf=")])[0]


def trials_of(plan):
    return [plan.settings(plan.planned_point(plan.point_of(number)), number) for number in range(plan.trials)]


def test_added_values_and_seeds_run_after_the_trials_that_are_kept(lab, ask, cli):
    before = ask("sweep", *ONE_WORKER, "optimizer.lr=0.01,0.1")
    records = [Path(each["dir"], "run.json").read_bytes() for each in before["trials"]]
    after = cli("resume", "s", "optimizer.lr=0.1,0.05", "seed=4", "--json")
    assert [Path(each["dir"], "run.json").read_bytes() for each in after["trials"][:2]] == records
    settings = [(each["overrides"]["optimizer.lr"], each["overrides"]["seed"]) for each in after["trials"]]
    assert settings == [(0.01, 0), (0.1, 0), (0.05, 0), (0.01, 4), (0.1, 4), (0.05, 4)]
    alone = mlrun.train("lab.yaml", ["optimizer.lr=0.1", "seed=4", "engine.threads=1"])
    assert_same_run(after["trials"][4]["dir"], alone.dir)
    row = next(each for each in after["leaderboard"] if each["overrides"] == {"optimizer.lr": 0.1})
    assert row["trials"] == ["t0001", "t0004"]
    assert row["mean"] == statistics.fmean(after["trials"][n]["best"]["metrics"]["val/loss"] for n in (1, 4))
    assert all(each["versus"]["pairs"] == 2 for each in after["leaderboard"][1:])


def test_a_grid_that_grows_in_any_order_has_each_trial_once_and_keeps_its_numbers(tmp_path):
    first = planned(tmp_path, "trainer.epochs=int(interval(2,3))", "sweep.sampler=grid", "model.hidden=[1],[2]")
    step = st.tuples(st.sampled_from(["trainer.epochs={}", "model.hidden=[{}]", "seed={}"]), st.integers(1, 4))

    @given(st.lists(step, max_size=3))
    def check(steps):
        plan, values = first, {"t": {2, 3}, "m": {1, 2}, "s": {0}}
        for form, value in steps:
            earlier = [{"seed": 0} | each for each in trials_of(plan)]
            write_plan(tmp_path, amended(plan, [form.format(value)], tmp_path))
            plan = read_plan(tmp_path)
            values[form[0]].add(value)
            assert [{"seed": 0} | each for each in trials_of(plan)][: len(earlier)] == earlier
        found = [(each["trainer.epochs"], each["model.hidden"][0], each.get("seed", 0)) for each in trials_of(plan)]
        assert sorted(found) == sorted((t, m, s) for t in values["t"] for m in values["m"] for s in values["s"])

    check()


def test_an_added_option_keeps_the_first_overrides_unless_the_files_have_changed(lab):
    plan = planned(lab, "conf=lab.yaml", "optimizer=sgd,adam", "optimizer.lr=0.25")
    composed = amended(plan, ["optimizer=rmsprop"], lab).compositions
    assert [each["tree"]["optimizer"]["lr"] for each in composed.values()] == [0.25] * 3
    (lab / "lab.yaml").write_text("trainer: {epochs: 7}")
    with pytest.raises(InputError, match="config files, which have changed"):
        amended(plan, ["optimizer=rmsprop"], lab)


@pytest.mark.parametrize(
    ("first", "more", "problem"),
    [
        ("optimizer.lr=0.1,0.2", "optimizer.lr=-1", r"t0002 \(optimizer.lr=-1\)"),
        ("optimizer.lr=0.1,0.2", "optimizer.lr=interval(0,1)", "List those to add"),
        ("optimizer.lr=0.1,0.2", "seed=range(6000)", "the limit is 10,000"),
        ("optimizer.lr=0.1,0.2", "model.dropout=0.1,0.2", "optimizer.lr or seed can get more values"),
        ("optimizer.lr=interval(0.1,1) sweep.trials=3", "optimizer.lr=2", "Raise sweep.trials"),
        ("optimizer.lr=0.1,0.2 sweep.confirm=2", "seed=1001", "sweep.confirm keeps"),
        ("optimizer.lr=0.1,0.2 sweep.confirm=2", "sweep.confirm=1", "can only be raised"),
        ("seed=0,1", "sweep.confirm=2", "only one"),
        ("loss=cross_entropy loss.label_smoothing=choice(0.0)", "loss.label_smoothing=0.1", "not comparable"),
    ],
)
def test_what_cannot_be_added_is_refused(project, first, more, problem):
    with pytest.raises(InputError, match=problem):
        amended(planned(project, *first.split()), [more], project)


def test_the_leaders_are_confirmed_on_fresh_seeds_whose_scores_alone_are_reported(lab, cli):
    sweep = cli("sweep", *ONE_WORKER, "optimizer.lr=1e-4,0.02,0.05,0.1", "seed=1000", "sweep.confirm=2", "--json")
    scores = {}
    for trial in sweep["trials"]:
        settings = trial["overrides"]["optimizer.lr"], trial["overrides"].get("seed", 1000)
        scores[settings] = trial["best"]["metrics"]["val/loss"]
    leaders = sorted((1e-4, 0.02, 0.05, 0.1), key=lambda rate: scores[rate, 1000])[:3]
    assert set(list(scores)[4:]) == {(rate, seed) for rate in leaders for seed in (1001, 1002)}
    fresh = {rate: statistics.fmean([scores[rate, 1001], scores[rate, 1002]]) for rate in leaders}
    best, rate = sweep["best"], min(fresh, key=fresh.get)
    assert (best["overrides"], best["mean"], best["count"]) == ({"optimizer.lr": rate}, fresh[rate], 2)
    assert best["search"]["mean"] == scores[rate, 1000]
    assert [each.get("confirmed") for each in sweep["leaderboard"]] == [True, True, True, None]
    assert "on 2 fresh seeds" in cli("show", "s").stdout
    assert cli("resume", "s", "sweep.confirm=3", "--json")["best"]["count"] == 3


def test_a_detached_sweep_is_cancelled_resumed_and_waited_for(lab, cli):
    (lab / "hold").touch()
    arguments = [*ONE_WORKER[:2], "run_id=s", "trainer.epochs=30", "seed=0,1"]
    try:
        assert cli("sweep", *arguments, "--detach", "--json")["status"] == "running"
        wait_until(lambda: logged_step("runs/s/t0000") > 0)
        assert cli("cancel", "s", "--json")["counts"] == {"interrupted": 1, "queued": 1}
        assert cli("resume", "s", "--detach", "--json")["status"] == "running"
    finally:
        (lab / "hold").unlink()
    ended = cli("resume", "s")
    assert "2 completed" in ended.stderr
    assert "2 of 2 trials trained without the speed-up of stacking, since a stack takes at least 4" in ended.stderr
    assert (lab / "runs/s/best.yaml").exists()
