"""`mlrun train`."""

from functools import partial
from typing import Annotated

from mlrun.cli.arguments import Detach, Json, Settings, flag, split_conf
from mlrun.cli.terminal import number, print_json, reporting, say, stdout_to_stderr
from mlrun.cli.views.run import finish_run, follow_job
from mlrun.errors import InputError


def train(
    settings: Settings = None,
    dry_run: Annotated[bool, flag("--dry-run", help="Check the config, the data and one step; write nothing.")] = False,
    multirun: Annotated[bool, flag("--multirun", "-m", help="Do as `mlrun sweep` does.")] = False,
    detach: Detach = False,
    as_json: Json = False,
) -> None:
    """Train one run.

    For example: `mlrun train conf=digits_mlp optimizer.lr=1e-3 trainer.epochs=5`

    Or any script: `mlrun train lr=1e-3 -- python train.py --lr {lr} --out {run_dir}`
    """
    if multirun:
        from mlrun.cli.sweep import sweep

        sweep(settings, dry_run, detach, as_json)
        return
    from mlrun.cli.views.progress import Display
    from mlrun.config.other_projects import suggesting_a_command
    from mlrun.config.schema import load_config
    from mlrun.config.search import SearchPath
    from mlrun.config.user_code import roots_for
    from mlrun.experiment import start
    from mlrun.launchers import single

    with reporting(as_json), stdout_to_stderr():
        if not settings:
            shipped = ", ".join(SearchPath().options("experiment"))
            raise InputError(
                "Say what to train: conf=FILE, data=table data.path=FILE data.target=COLUMN, -- python SCRIPT, "
                f"or conf=NAME for one of {shipped}."
            )
        conf, overrides = split_conf(settings)
        with suggesting_a_command("train", conf, overrides):
            checked, folder = load_config(conf, overrides)
            checked = single.for_one_run(checked, overrides)
            if dry_run:
                report = start.dry_run(checked, roots_for(folder), Display())
            else:
                run = single.start(checked, roots_for(folder), detach, Display(), partial(follow_job, detach=detach))
    if not dry_run:
        finish_run(run, as_json)
        return
    metrics = report["metrics"]
    found = f"the first step's loss is {number(metrics['train/loss'])}" if metrics else "the command can be started"
    say(f"The dry run passed: {found}. Nothing was written.")
    if as_json:
        print_json(report)
