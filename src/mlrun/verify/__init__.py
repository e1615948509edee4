"""Checks to call from a test suite. The names in `__all__` are public; the submodules are not."""

from mlrun.checks.report import Check, Report
from mlrun.verify.gradients import gradcheck
from mlrun.verify.promises import verify

__all__ = ["Check", "Report", "gradcheck", "verify"]
