"""Arguments that only look like numbers reach a script as they were written."""

from pathlib import Path

import pytest

from mlrun.config.schema import load_config
from mlrun.sweep.amending import amended
from mlrun.sweep.configs import config_at
from mlrun.sweep.planning import make_plan

pytestmark = pytest.mark.usefixtures("project")


def printed(folder):
    return Path(folder, "output.log").read_text().strip()


def arguments_of(plan):
    return [config_at(plan, plan.planned_point(n), n).command.args["v"] for n in range(plan.trials)]


def test_a_run_and_its_config_keep_the_spelling(ask):
    settings = ["a=1.10", "b=007", "c=1234e56", "d=[--v,2.50,'x,1.0,y',3]", "e=1e-3", "f=1.0"]
    run = ask("train", *settings, "--", "echo", *(f"{{{name}}}" for name in "abcdef"))
    again = ask("train", f"conf={run['dir']}/config.yaml")
    assert printed(run["dir"]) == printed(again["dir"]) == "1.10 007 1234e56 --v 2.50 x,1.0,y 3 0.001 1.0"


def test_a_file_keeps_the_spelling_of_arguments_alone():
    Path("c.yaml").write_text("command: {run: 'echo {v} {w}', args: {v: 3.10, w: [1.20]}}\nvars: {x: 3.10}")
    config = load_config("c.yaml")[0]
    assert str((config.command.args, config.vars)) == "({'v': 3.10, 'w': [1.20]}, {'x': 3.1})"
    assert load_config("c.yaml", ["command.args={v:2.5}"])[0].command.args["v"] == 2.5


@pytest.mark.parametrize(
    "sweep", ["params: {v: [1.1, 1.10]}", "params: {v: '1.1,1.10'}", "cases: [{v: 1.1}, {v: 1.10}]"]
)
def test_a_swept_file_keeps_the_spelling(sweep):
    Path("c.yaml").write_text(f"command: {{run: 'echo {{v}}'}}\nsweep: {{{sweep}}}")
    assert arguments_of(make_plan("c.yaml", [])[0]) == [1.1, "1.10"]


def test_a_value_that_is_added_keeps_its_spelling():
    plan = make_plan(None, ["v=1.1,1.2", "--", "echo", "{v}"])[0]
    assert str(arguments_of(amended(plan, ["v=1.20,1.30"], Path()))) == "[1.1, 1.2, '1.20', 1.30]"


def test_a_number_with_a_last_zero_is_passed_as_typed_and_read_as_a_number(ask):
    words = ["--", "echo", "val_loss=1", "{p}", "{q}", "{r}"]
    ask("sweep", "run_id=s", "launcher.workers=1", "p=0.10,0.05", "q=2.50", "vars.x=3", "r=${vars.x}", *words)
    sweep = ask("resume", "s", "p=0.10,.20")
    assert [printed(each["dir"]) for each in sweep["trials"]] == [
        f"val_loss=1 {p} 2.50 3" for p in ("0.10", "0.05", ".20")
    ]
    assert [each["overrides"]["p"] for each in sweep["trials"]] == [0.1, 0.05, 0.2]
    assert ask("show", "s/t0002")["config"]["command.args.p"] == 0.2
    assert [each["id"] for each in ask("ls", "s", "--where", "p=0.1")] == ["t0000"]
    assert printed(ask("train", "conf=runs/s/best.yaml")["dir"]) == "val_loss=1 0.10 2.50 3"


def test_swept_values_stay_apart_and_are_still_ordered_by_size(ask):
    sweep = ask("sweep", "run_id=s", "launcher.workers=1", "v=1.2,1.10,1.1", "--", "echo", "val_loss=1", "v{v}")
    assert [printed(each["dir"]) for each in sweep["trials"]] == [
        "val_loss=1 v1.2",
        "val_loss=1 v1.10",
        "val_loss=1 v1.1",
    ]
    rows = ask("compare", "s", "--where", "v>1", "--sort", "v")["rows"]
    assert [row["config"]["command.args.v"] for row in rows] == ["1.10", 1.1, 1.2]


@pytest.mark.parametrize("section", ["command", "trainer"])
def test_a_section_that_is_set_to_null_is_refused(ask, section):
    run = ask("train", "--", "true")
    assert (
        f"{section} is a section, so it cannot be null"
        in ask("resume", run["id"], f"{section}=null", status=2)["error"]
    )
