"""The Python page names everything public, and its examples do what it says."""

import contextvars
import re
from pathlib import Path

import pytest

import mlrun
from mlrun import autograd, nn, optim, verify

PAGE = (Path(__file__).parents[2] / "docs" / "python.md").read_text()


def run_example(containing):
    (code,) = (block for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL) if containing in block)
    names = {}
    contextvars.copy_context().run(exec, code, names)  # so that its seed does not outlive it
    return names


@pytest.mark.parametrize("package", [mlrun, autograd, nn, nn.init, optim, verify], ids=lambda package: package.__name__)
def test_every_public_name_is_listed(package):
    assert set(package.__all__) <= set(re.findall(r"`(\w+)[`(]", PAGE))


def test_the_hand_written_loop_learns():
    assert run_example("optimizer.step()")["accuracy"] > 0.97


def test_the_custom_op_gives_the_stated_gradient():
    assert run_example("class Log1p")["x"].grad.tolist() == [1, 0.5]
