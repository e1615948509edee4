"""The reference is the code's, and the keys that the other pages name exist."""

import re
import runpy

import pytest
import yaml

from docs.manual import PAGES, ROOT, prose, spans
from mlrun.config.options import OPTIONS, option_class
from mlrun.config.schema import Config, Target, load_config
from mlrun.settings import field_types

REFERENCE = runpy.run_path(str(ROOT / "docs/reference.py"))


def test_every_key_has_a_description():
    describe = REFERENCE["description"]
    assert all(describe(cls, key) for cls in REFERENCE["settings_classes"]() for key in field_types(cls))


def test_a_key_without_a_description_is_named():
    with pytest.raises(LookupError, match=r"Target\.keys has no description"):
        REFERENCE["description"](Target, "keys")


def test_the_reference_is_up_to_date():
    stale = [path.name for path, text in REFERENCE["pages"]().items() if path.read_text() != text]
    assert not stale, "Run `make surface`."


@pytest.mark.parametrize("group", ["model", "optimizer", "scheduler", "loss"])
def test_the_defaults_in_the_reference_are_those_of_a_composed_config(group):
    shared, *parts = re.split(rf"^### `{group}=(\w+)`", sections_of_keys()[group], flags=re.MULTILINE)
    assert parts[::2] == list(OPTIONS[group])
    for option, text in zip(parts[::2], parts[1::2], strict=True):
        rows = re.findall(rf"^\| `{group}\.(\w+)` \|[^|]*\| (?:`(.*?)`)? \|", shared + text, re.MULTILINE)
        shown = {"name": option} | {key: yaml.safe_load(value) for key, value in rows}
        assert shown == load_config(None, [f"{group}={option}"])[0].tree()[group]


def sections_of_keys():
    parts = re.split(r"^## `(.*)`\n", prose("reference/keys.md"), flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


@pytest.mark.parametrize("page", PAGES)
def test_keys_in_the_text_exist(page):
    known = {name: set(field_types(field_types(Config)[name])) for name in ("trainer", "sweep")}
    for group, options in OPTIONS.items():
        known[group] = {
            "name",
            "_target_",
            *(key for name in options for key in field_types(option_class(group, name))),
        }
    known["data"] |= {"num_workers", "collate_fn"}  # of a _target_
    del known["model"]  # a model of the user's own may take any key
    named = re.findall(rf"(?:^|[ '])({'|'.join(known)})\.(\w+)\b(?!\()", "\n".join(spans(prose(page))), re.MULTILINE)
    files, lightning = ("py", "json", "yaml"), ("callback_metrics", "should_stop")
    assert [f"{group}.{key}" for group, key in named if key not in (*known[group], *files, *lightning)] == []
