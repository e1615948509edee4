"""`mlrun gradcheck`."""

from typing import Annotated

from mlrun.cli.arguments import Json, Settings, flag, split_conf
from mlrun.cli.terminal import reporting, stdout_to_stderr
from mlrun.cli.views.checks import finish_checks


def gradcheck(
    settings: Settings = None,
    full: Annotated[bool, flag("--full", help="Check each element, not random directions.")] = False,
    as_json: Json = False,
) -> None:
    """Check your model's gradients on a real batch, and name the operation at fault.

    With no `conf`, check every primitive, layer and loss on an engine.
    """
    from mlrun.verify import gradcheck

    with reporting(as_json), stdout_to_stderr():
        report = gradcheck(*split_conf(settings), full=full)
    finish_checks(report, as_json)
