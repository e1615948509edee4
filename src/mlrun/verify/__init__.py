"""Checks to call from a test suite. The names in `__all__` are public; the submodules are not."""

from mlrun.verify.gradients import gradcheck
from mlrun.verify.promises import verify
from mlrun.verify.report import Check, Report

__all__ = ["Check", "Report", "gradcheck", "verify"]
