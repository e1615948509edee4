"""The manual's keys and defaults are the schema's, and the other way round."""

import re

import pytest
import yaml

from docs.manual import PAGES, prose, sections, spans, tables
from mlrun.config.options import OPTIONS, option_class
from mlrun.config.schema import Config, load_config
from mlrun.settings import field_types

REQUIRED = {"table": ["path", "target"], "images": ["path"], "arrays": ["path"]}
# Where each table of keys stands, and the group or section, and the option, that its bare keys belong to.
KEY_TABLES = {
    ("config.md", "Top level"): ("", None),
    ("config.md", "`engine`"): ("engine", "numpy"),
    ("config.md", "`trainer`"): ("trainer", None),
    ("data.md", "Splits"): ("data", "table"),
    ("data.md", "Tables"): ("data", "table"),
    ("data.md", "Image folders"): ("data", "images"),
    ("data.md", "Text"): ("data", "text"),
    ("data.md", "Arrays"): ("data", "arrays"),
    ("sweeps.md", "Searching and pruning"): ("sweep", None),
    ("sweeps.md", "On Slurm"): ("launcher", "slurm"),
    ("scripts.md", "The `command` section"): ("command", None),
    ("torch.md", "The `engine` section"): ("engine", "torch"),
    ("popxl.md", "Settings"): ("engine", "popxl"),
    ("stochastic.md", "Settings"): ("data", "rollouts"),
}
# The tables whose rows are a group's options.
OPTION_TABLES = ("model", "optimizer", "scheduler", "loss")


def defaults(group, option=None):
    """As composed, so with what the option's file says."""
    chosen = [f"{group}={option}", *(f"{group}.{key}=x" for key in REQUIRED.get(option, ()))] if option else []
    tree = load_config(None, ["--", "true"] if group == "command" else chosen)[0].tree()
    if group:
        found = tree[group]
    else:
        found = {"environment": None, "command": None, **tree, "runs_dir": "runs", "data": tree["data"]["name"]}
    return {key: None if key in REQUIRED.get(option, ()) else value for key, value in found.items() if key != "name"}


def value_of(text):
    """To YAML, 1e-3 is text and *.py an alias."""
    if text.startswith("*"):
        return text
    return float(text) if re.fullmatch(r"[\d.]+e-?\d+", text) else yaml.safe_load(text)


def literals(cell):
    """The values that a cell begins with. One in words has none."""
    found = re.match(r"(?:(?:`[^`]+`|null\b|true\b|false\b|\d[\d.]*)(?:, (?!or)|$|(?= \()))+", cell)
    return [value_of(each.strip("`")) for each in re.findall(r"`[^`]+`|[^, ]+", found[0])] if found else []


def key_rows(page, heading):
    for table in tables(sections(page)[heading]):
        if "Default" in table[0] and "key" in next(iter(table[0])).lower():
            yield from ((spans(next(iter(row.values()))), row["Default"]) for row in table)


def test_every_table_of_keys_is_checked():
    found = {(page, heading) for page in PAGES for heading in sections(page) if any(key_rows(page, heading))}
    assert found == KEY_TABLES.keys()


@pytest.mark.parametrize(("page", "heading"), KEY_TABLES)
def test_a_tables_keys_exist_and_have_the_defaults_shown(page, heading):
    group, option = KEY_TABLES[page, heading]
    own, wrong = defaults(group, option), []
    others = {"model": defaults("model", "gpt"), "trainer": defaults("trainer"), group: own}
    for keys, cell in key_rows(page, heading):
        section = keys[0].rpartition(".")[0]
        actual = [others.get(section, own)[key.rpartition(".")[2]] for key in keys]
        shown = literals(cell)
        if shown and len(shown) != len(keys):  # one value for several keys, or a list for one
            shown = [shown] if shown[1:] else shown * len(keys)
        for key, value, said in zip(keys, actual, shown or [None] * len(keys), strict=True):
            # A default of null stands for one that is worked out, which the cell may give in words or as a number.
            # An empty snapshot stands for the usual globs.
            if (
                (value is not None and value != said and key != "snapshot")
                if shown
                else (value and cell and not isinstance(value, dict) and key != "dir")
            ):
                wrong.append((key, cell, value))
    assert wrong == []


@pytest.mark.parametrize("group", OPTION_TABLES)
def test_each_option_has_a_row_with_its_defaults(group):
    text = sections("config.md")[f"`{group}`"]
    rows = {name: row for row in next(tables(text)) for name in spans(row["Option"])}
    programs = {"poisson", "corridor", "variational"}  # docs/stochastic.md has these
    assert rows.keys() == OPTIONS[group].keys() - programs
    for name, row in rows.items():
        said = dict(each.split(": ", 1) for each in spans(" ".join(row.values())) if ": " in each)
        said |= dict(zip(["interval"], spans(row.get("`interval`", "")), strict=False))
        actual = defaults(group, name)
        if "for `" in row.get("Keys", ""):
            said = said if f"for `{name}`" in row["Keys"] else {}
        assert {key: value_of(value) for key, value in said.items()} == {key: actual[key] for key in said}, name


PLACES = {
    "engine": {"numpy": ["config.md"], "torch": ["config.md", "torch.md"], "popxl": ["popxl.md"]},
    "model": {"gpt": ["data.md"], **{name: ["stochastic.md"] for name in ("poisson", "corridor", "variational")}},
    "data": {name: ["data.md", "stochastic.md"] for name in OPTIONS["data"]},
    "launcher": {name: ["sweeps.md"] for name in OPTIONS["launcher"]},
    "sweep": {None: ["sweeps.md"]},
    "command": {None: ["scripts.md"]},
}


@pytest.mark.parametrize("group", [*OPTIONS, "trainer", "sweep", "command", ""])
def test_every_key_is_on_its_page(group):
    missing = []
    for option in OPTIONS.get(group, [None]):
        text = "".join(map(prose, PLACES.get(group, {}).get(option, ["config.md"])))
        words = {word for span in spans(text) for word in re.findall(r"\w+", span)}
        missing += [(option, key) for key in defaults(group, option) if key not in words]
    assert missing == []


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
