"""`mlrun sweep`."""

import shlex
from typing import Annotated

from mlrun.cli.arguments import Detach, Json, Settings, flag, split_conf
from mlrun.cli.terminal import reporting, stdout_to_stderr
from mlrun.cli.views.sweep import finish_sweep, list_planned
from mlrun.errors import InputError


def sweep(
    settings: Settings = None,
    dry_run: Annotated[bool, flag("--dry-run", help="Check and list the trials; write nothing.")] = False,
    detach: Detach = False,
    as_json: Json = False,
) -> None:
    """Train a trial for each combination of values, and rank the settings.

    For example: `mlrun sweep conf=digits_mlp optimizer.lr=1e-3,1e-2 seed=0,1,2`

    Or any script: `mlrun sweep lr=1e-3,1e-2 seed=0,1,2 -- python train.py --lr {lr} --seed {seed}`
    """
    from mlrun.cli.views.sweep_progress import SweepDisplay
    from mlrun.config.other_projects import suggesting_a_command
    from mlrun.sweep import driver
    from mlrun.sweep.planning import make_plan

    with reporting(as_json):
        if not settings:
            raise InputError("Say what to sweep, as in `mlrun sweep conf=digits_mlp optimizer.lr=1e-3,1e-2`.")
        with stdout_to_stderr():
            conf, overrides = split_conf(settings)
            with suggesting_a_command("sweep", conf, overrides):
                plan, first = make_plan(conf, overrides)
            if dry_run:
                driver.check_first_trial(plan, first)
            else:
                ending = driver.start_sweep(plan, first, f"mlrun sweep {shlex.join(settings)}", SweepDisplay(), detach)
        if dry_run:
            list_planned(plan, as_json)
        else:
            finish_sweep(ending, as_json)
