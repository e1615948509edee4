"""What is released stays as it is, and the manual agrees with it."""

import difflib
import inspect
import re
from pathlib import Path

from release import surface

ROOT = Path(__file__).parents[2]
MANUAL = "\n".join(path.read_text() for path in (ROOT / "README.md", *(ROOT / "docs").rglob("*.md")))
CODE = re.findall(r"```.*?```|`[^`\n]+`", MANUAL, re.DOTALL)
WORDS = {word for span in CODE for word in re.findall(r"[\w-]+", span)}


def test_the_surface_is_as_listed():
    lines = difflib.ndiff(surface.SNAPSHOT.read_text().splitlines(), surface.describe().splitlines())
    changes = "\n".join(line for line in lines if line.startswith(("-", "+")))
    assert not changes, f"Users rely on each - line. List a + line with `make surface`, and in the manual.\n{changes}"


def test_the_manual_names_every_public_name_and_member():
    missing = [name for name in surface.exported() if name.rpartition(".")[2] not in WORDS]
    for name, kind in (surface.exported() | surface.RETURNED).items():
        if inspect.isclass(kind):
            # A class may keep its arguments under their own names.
            known = WORDS | inspect.signature(kind.__init__).parameters.keys()
            missing += [f"{name}.{each}" for each in surface.members(kind) if each not in known and each[0] != "_"]
    assert not missing, " ".join(missing)


def test_the_manual_names_every_command_and_flag():
    commands = surface.commands()
    options = [each for command in commands.values() for each in command.params if each.param_type_name == "option"]
    spellings = [name.split()[-1:] for name in commands] + [[*each.opts, *each.secondary_opts] for each in options]
    missing = {each[0] for each in spellings if WORDS.isdisjoint(each)}
    assert not missing, " ".join(sorted(missing))
