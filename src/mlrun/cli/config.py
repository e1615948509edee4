"""`mlrun config`."""

import sys

from mlrun.cli.arguments import Json, Settings, split_conf
from mlrun.cli.terminal import print_json, reporting, stdout_to_stderr


def config(settings: Settings = None, as_json: Json = False) -> None:
    """Print a config with every key, once it is composed and checked."""
    from mlrun.config.interpolation import as_written
    from mlrun.config.schema import load_config

    with reporting(as_json), stdout_to_stderr():
        checked = load_config(*split_conf(settings))[0]
    if as_json:
        print_json(as_written(checked.tree()))
    else:
        sys.stdout.buffer.write(checked.to_yaml().encode())  # as a config file is read, whatever the locale
