"""The manual names every key, its links lead somewhere, and the config page's examples train."""

import re
from pathlib import Path

import numpy as np
import pytest

import mlrun
from mlrun.experiment.config.options import OPTIONS, option_class
from mlrun.experiment.config.schema import Config
from mlrun.runs.trackers import TRACKERS
from mlrun.settings import field_types

ROOT = Path(__file__).parents[2]
PAGES = {path: path.read_text() for path in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))}
SECTIONS = [
    *(option_class(group, name) for group, options in OPTIONS.items() for name in options),
    *(field_types(Config)[name] for name in ("trainer", "sweep")),
    *TRACKERS.values(),
    Config,
]


def test_every_key_is_in_the_manual():
    quoted = {
        word
        for text in PAGES.values()
        for span in re.findall(r"`([^`\n]+)`", text)
        for word in re.findall(r"\w+", span)
    }
    missing = {f"{section.__name__}.{key}" for section in SECTIONS for key in field_types(section) if key not in quoted}
    assert missing == set()


def test_links_lead_to_files():
    links = [(path, link) for path, text in PAGES.items() for link in re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", text)]
    assert [(path.name, link) for path, link in links if not (path.parent / link).exists()] == []


@pytest.mark.parametrize(("conf", "metric"), [("my.yaml", "val/accuracy"), ("net.yaml", "val/errors")])
def test_the_config_pages_examples_train(project, conf, metric):
    for text, name in re.findall(r"```\w+\n(# (\w+\.\w+)\n.*?)```", PAGES[ROOT / "docs/config.md"], re.DOTALL):
        (project / name).write_text(text)
    x = np.random.default_rng(0).normal(size=(200, 3))
    np.savez("d.npz", x_train=x, y_train=x[:, 0] > 0)
    assert metric in mlrun.train(conf).metrics
