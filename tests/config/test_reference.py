"""The config page's examples train."""

import re
from pathlib import Path

import numpy as np
import pytest

import mlrun

PAGE = (Path(__file__).parents[2] / "docs/config.md").read_text()


@pytest.mark.parametrize(("conf", "metric"), [("my.yaml", "val/accuracy"), ("net.yaml", "val/errors")])
def test_the_config_pages_examples_train(project, conf, metric):
    for text, name in re.findall(r"```\w+\n(# (\w+\.\w+)\n.*?)```", PAGE, re.DOTALL):
        (project / name).write_text(text)
    x = np.random.default_rng(0).normal(size=(200, 3))
    np.savez("d.npz", x_train=x, y_train=x[:, 0] > 0)
    assert metric in mlrun.train(conf).metrics
