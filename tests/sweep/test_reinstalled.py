"""A stored sweep under an mlrun that is installed elsewhere, as after an upgrade or on a cluster's nodes."""

from pathlib import Path

import pytest

from mlrun.config.files import CONF_DIR
from mlrun.sweep.configs import config_at
from mlrun.sweep.plan import read_plan
from mlrun.sweep.planning import make_plan


@pytest.mark.parametrize("arguments", [["lr=1,2", "--", "echo", "{lr}"], ["seed=0,1", "data=digits", "model=mlp"]])
def test_shipped_defaults_are_not_taken_for_the_users_settings(project, arguments):
    (project / "conf").mkdir()
    (project / "conf/mine.yaml").write_text("tags: [mine]")
    plan, first = make_plan(str(project / "conf/mine.yaml"), arguments)
    Path("plan.json").write_text(plan.encode().decode().replace(str(CONF_DIR), "/elsewhere/mlrun/conf"))
    config = config_at(read_plan(Path()), plan.first_point, 0)
    assert (config, config.given) == (first, first.given)
    assert "tags" in config.given and "optimizer" not in config.given
