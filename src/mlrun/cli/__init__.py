"""Internal: the `mlrun` command. Commands import what they need when they run, so that `--help` is quick."""

from mlrun.cli.app import main

__all__ = ["main"]
