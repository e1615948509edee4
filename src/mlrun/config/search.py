"""Where config files are looked for: beside the user's file, then among the shipped ones."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from mlrun.config.files import CONF_DIR
from mlrun.config.options import is_option, option_names
from mlrun.errors import InputError, suggest

GROUPS = ("engine", "model", "data", "optimizer", "scheduler", "loss", "launcher")
_SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class SearchPath:
    """The search path for config files."""

    user_folder: Path | None = None  # where the user's config is

    @property
    def _folders(self) -> list[Path]:
        return [self.user_folder, CONF_DIR] if self.user_folder else [CONF_DIR]

    def find(self, name: str, other_than: Path | None = None) -> Path | None:
        for folder in self._folders:
            for suffix in ("",) if name.endswith(_SUFFIXES) else _SUFFIXES:
                path = folder / f"{name}{suffix}"
                if os.path.isfile(path) and not (other_than and path.samefile(other_than)):
                    return path
        return None

    def is_group(self, name: str) -> bool:
        return bool(self._files(name))

    def has_option(self, group: str, option: object) -> bool:
        return isinstance(option, str) and (bool(self.find(f"{group}/{option}")) or is_option(group, option))

    def options(self, group: str) -> list[str]:
        """Those that have a file, and those of plugins."""
        return sorted({*self._files(group), *option_names(group)})

    def _files(self, group: str) -> set[str]:
        folders = [folder / group for folder in self._folders if os.path.isdir(folder / group)]
        return {path.stem for folder in folders for path in folder.iterdir() if path.suffix in _SUFFIXES}


def find_config(conf: str) -> Path:
    """A file, a run folder, a file without its suffix, or a shipped experiment."""
    given = conf if os.path.lexists(conf) else os.path.expanduser(conf)
    if given.endswith((".py", ".sh")):
        program = "python" if given.endswith(".py") else "sh"
        raise InputError(
            f"conf: {conf} is a script, not a config. To run it as it is, put its command after --, as in:\n"
            f"  mlrun train lr=1e-3 -- {program} {shlex.quote(conf)} --lr {{lr}}"
        )
    for candidate in (given, *(given + suffix for suffix in _SUFFIXES)):
        if os.path.isfile(candidate):
            return Path(candidate)
    if shipped := SearchPath().find(f"experiment/{conf}"):
        return shipped
    if conf and os.path.isfile(os.path.join(given, "config.yaml")):
        return Path(given, "config.yaml")
    if conf.endswith(_SUFFIXES) or os.sep in conf:
        raise InputError(f"conf: there is no file {conf}. Check the path, which starts at {Path.cwd()}.")
    hint = suggest(conf, SearchPath().options("experiment"), "shipped experiments")
    raise InputError(f"conf: '{conf}' is neither a file nor a shipped experiment. {hint}")
