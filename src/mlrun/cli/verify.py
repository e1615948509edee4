"""`mlrun verify`."""

from mlrun.cli.arguments import Json, Settings, split_conf
from mlrun.cli.terminal import reporting, stdout_to_stderr
from mlrun.cli.views.checks import finish_checks
from mlrun.errors import InputError


def verify(settings: Settings = None, as_json: Json = False) -> None:
    """Try gradients, exact resume and the agreement of the engines on the first steps of your config."""
    from mlrun.verify import verify

    with reporting(as_json), stdout_to_stderr():
        if not settings:
            raise InputError("Say what to verify, as in `mlrun verify conf=digits_mlp`.")
        report = verify(*split_conf(settings))
    finish_checks(report, as_json)
