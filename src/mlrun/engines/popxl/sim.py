"""The public name under which the popxl simulator is installed."""

from mlrun.popxl_simulator import install

__all__ = ["install"]
