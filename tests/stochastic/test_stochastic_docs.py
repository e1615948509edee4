import json
import re
from pathlib import Path

import mlrun
from support import command, history

PAGE = (Path(__file__).parents[2] / "docs/stochastic.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_the_first_program_trains(project):
    Path("bet.py").write_text(blocks("python")[0])
    Path("bet.yaml").write_text(blocks("yaml")[0])
    assert history(mlrun.train("bet.yaml").dir)[-1]["bets"] > 0.9
    exec(blocks("python")[1], names := {})
    assert names["program"].logit.value > 2


def test_the_hand_written_graph_runs():
    exec(blocks("python")[2], {})


def test_the_command_tests_a_program_for_bias(project):
    done = command("gradcheck", "conf=poisson", "--json")
    (check,) = json.loads(done.stdout)["checks"]
    assert (done.returncode, check["name"], check["status"]) == (0, "bias log_rate", "passed")
