"""The Python page's examples do what it says."""

import contextvars
import re
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs" / "python.md").read_text()


def run_example(containing):
    (code,) = (block for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL) if containing in block)
    names = {}
    contextvars.copy_context().run(exec, code, names)  # so that its seed does not outlive it
    return names


def test_the_hand_written_loop_learns():
    assert run_example("optimizer.step()")["accuracy"] > 0.97


def test_the_custom_op_gives_the_stated_gradient():
    assert run_example("class Log1p")["x"].grad.tolist() == [1, 0.5]
