"""Filling a command's placeholders. A value is always one word or part of one, whatever it holds."""

import json
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlrun.config.command import PLACEHOLDER, CommandSettings
from mlrun.config.interpolation import fill_in
from mlrun.settings import SettingError

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "fish")
_SCRIPT_FLAG = re.compile(r"-[a-zA-Z]*c[a-zA-Z]*")


def filled(templates: Sequence[str], command: CommandSettings, seed: int, folder: Path) -> list[str]:
    """A list that fills a whole word becomes a word for each item, and within a word it is written as [a,b]."""
    templates, args = fill_in([list(templates), command.args], {"run:dir": str(folder)}, "command")
    values, words = {**args, "seed": seed, "run_dir": str(folder)}, list[str]()
    for template in templates:
        names = [match["name"] for match in PLACEHOLDER.finditer(template) if match["name"]]
        if _is_read_by_a_shell(words):
            for name in (name for name in names if not _is_inert(_text(values[name]))):
                raise SettingError(
                    name,
                    "would be read by the shell that the command starts. Pass it as an argument, as in "
                    f"""sh -c 'python train.py "$1"' sh {{{name}}}.""",
                )
        if names and template == f"{{{names[0]}}}" and isinstance(values[names[0]], list):
            words += map(_text, values[names[0]])
        else:
            words.append(PLACEHOLDER.sub(lambda match: match["literal"] or _text(values[match["name"]]), template))
    if any("\0" in word for word in words):
        raise SettingError("command", "holds a NUL character, which no program can be given. Remove it.")
    return words


def _text(value: Any) -> str:
    if isinstance(value, str | float):
        return str(value)
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _is_read_by_a_shell(before: Sequence[str]) -> bool:
    """Whether the next word is the script of `sh -c`."""
    has_shell = any(os.path.basename(word) in _SHELLS for word in before)
    return has_shell and _SCRIPT_FLAG.fullmatch(before[-1]) is not None


def _is_inert(text: str) -> bool:
    return shlex.quote(text) == text
