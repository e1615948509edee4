"""The `command` section: a program that does its own training, and the arguments that are filled into it."""

import dataclasses
import os
import re
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar

from mlrun.config.files import CONF_DIR
from mlrun.config.interpolation import flatten, leaves
from mlrun.config.overrides import Override
from mlrun.errors import suggest
from mlrun.settings import (
    ONE_VALUE,
    FilePath,
    Index,
    Origin,
    Origins,
    Range,
    SettingError,
    build,
    check,
    origin_of,
)

_NAME = r"[^\W\d][\w./@-]*"
# `{{name}}` is the text {name}, and `${name}` is left to the script.
PLACEHOLDER = re.compile(rf"\{{(?P<literal>\{{{_NAME}\}})\}}|(?<!\$)\{{(?P<name>{_NAME})\}}")
# As in {lr:.3f}, {lr!r} and { lr }, which the script would get as they are.
_FORMATTED = re.compile(rf"(?<![${{])\{{(?={_NAME}[:! ]| ) *(?P<name>{_NAME})(?::[\d.]*[defgs%]|![rs])? *\}}")
ALWAYS_THERE = ("seed", "run_dir")
TEMPLATE_KEYS = ("command.run", "command.resume", "command.outputs")
# All else in a config is about a model that mlrun trains.
_SECTIONS = ("command", "seed", "runs_dir", "run_id", "tags", "vars", "trackers", "launcher", "sweep", "environment")
_TRAINER_KEYS = ("trainer.monitor", "trainer.mode", "trainer.early_stop_patience")
_SHELL_SYNTAX = re.compile(r"&&?|\|\|?|;|[12&]?>>?(&[12])?|<")


@dataclass(frozen=True, kw_only=True)
class CommandSettings:
    hints: ClassVar = {"run": "Put the command after --, as in `mlrun train lr=0.1 -- python train.py --lr {lr}`."}

    run: tuple[str, ...] | str
    """The command, as a list of words or as text that is split by a shell's quoting. It is what follows `--`."""
    args: dict[str, Any] = field(default_factory=dict)
    """A value for each placeholder, whose name may hold dots. On the command line, `lr=` is short for
    `command.args.lr=`."""
    resume: tuple[str, ...] | str | None = None
    """The command that continues an unfinished run. Without it, such a run starts again."""
    patterns: tuple[str, ...] | str = ()
    """Regular expressions for other output. Each named group is a metric, or the `step`, `epoch` or `split`."""
    outputs: tuple[str, ...] | str = ()
    """Globs of files that the script writes elsewhere, which are copied into the run's folder once it completes. Unless
    each has a placeholder, trials run one at a time, since they would write the same files."""
    dir: FilePath | None = None
    """Where it runs. By default the working directory, or the folder of a config file that has the script beside it."""
    gpus: Index | None = None
    """GPUs for each trial on this machine, through `CUDA_VISIBLE_DEVICES`: by default 1, where there are any. A single
    run sees them all unless this is set. With 0, there is a worker for each core."""
    grace_s: Annotated[float, Range(at_least=0, at_most=86_400)] = 20.0
    """The seconds that the script has to save and exit, between SIGTERM and SIGKILL."""

    def __post_init__(self) -> None:
        for key in ("patterns", "outputs"):
            if isinstance(getattr(self, key), str):
                object.__setattr__(self, key, (getattr(self, key),))
        self.words("run")
        if self.resume is not None:
            self.words("resume")
        for pattern in self.patterns:
            try:
                groups = re.compile(pattern).groupindex
            except (re.error, OverflowError, RecursionError) as error:
                raise SettingError("patterns", f"has '{pattern}', which is no regular expression: {error}.") from None
            if not groups:
                raise SettingError("patterns", f"has '{pattern}', which names nothing. Write as (?P<val_loss>\\S+).")

    def words(self, key: str) -> list[str]:
        """The program and arguments of `run` or `resume`, with their placeholders."""
        written = getattr(self, key)
        words = _split(written, key) if isinstance(written, str) else list(written)
        if not words or not words[0]:
            raise SettingError(key, "is empty. Name a program, as in python train.py.")
        return words

    @property
    def placeholders(self) -> set[str]:
        return _placeholders(vars(self))


def argument_name(key: str, section: Any) -> str | None:
    """The argument that an override sets, if the config has a `command` section: `lr=` is `command.args.lr=`."""
    if not isinstance(section, dict) or not isinstance(section.get("args") or {}, dict):
        return None
    if key.startswith("command.args."):
        return key.removeprefix("command.args.")
    picks_a_file = key == "experiment" and key not in _placeholders(section)
    return None if _applies(key) or picks_a_file else key


def set_argument(section: dict[str, Any], name: str, override: Override, origins: dict[str, Origin]) -> None:
    """By its whole name, since a script may take both `model` and `model.lr`."""
    args = section["args"] = dict(flatten(section.get("args") or {}, _placeholders(section)))
    if not override.remove:
        args[name], origins[f"command.args.{name}"] = override.value, override.origin
    elif args.pop(name, override) is override:
        raise SettingError(override.key, "is not in this config. `mlrun config` shows what is.")


def check_command(values: dict[str, Any], origins: Origins) -> CommandSettings:
    """The section of a config's `values`. Refuses whatever else in them the command would never see."""
    section = check(dict[str, Any], values["command"], "command", origins)
    command = build(CommandSettings, {k: v for k, v in section.items() if v is not None}, "command", origins)
    for key, origin in origins.items():
        is_default = origin.place.startswith(f"{CONF_DIR}/") and not origin.place.startswith(f"{CONF_DIR}/experiment/")
        if not _applies(key) and not is_default:
            problem = "does nothing for a command, which trains by itself. Remove it, or move it under command.args."
            raise SettingError(key, problem, origins)
    used = command.placeholders
    args = {name: _as_typed(name, value, origins) for name, value in flatten(command.args, used)}
    for match in (match for text in _templates(vars(command)) for match in _FORMATTED.finditer(text)):
        if match["name"] in (*args, *ALWAYS_THERE):
            problem = f"has {match[0]}, but a placeholder takes no format or spaces. Write {{{match['name']}}}."
            raise SettingError("command", problem, origins)
    for name in args:
        if name in ALWAYS_THERE:
            fix = "Set seed itself." if name == "seed" else "Set runs_dir or run_id."
            raise SettingError(f"command.args.{name}", f"is filled in by mlrun. {fix}", origins)
        if name not in used:
            hint = suggest(name, [*(used - args.keys()), *_SECTIONS, *_TRAINER_KEYS])
            hint = hint if hint.startswith("Did") else f"Put {{{name}}} where its value belongs, or remove it."
            place = {name: origin_of(f"command.args.{name}", origins)}
            raise SettingError(name, f"does nothing, since the command has no placeholder for it. {hint}", place)
    for name in sorted(used - {*args, *ALWAYS_THERE}):
        key = f"command.args.{name}" if _applies(name) else name
        fix = f"Add {key}=VALUE, or write {{{{{name}}}}} for the text itself."
        raise SettingError("command", f"has the placeholder {{{name}}}, which has no value. {fix}", origins)
    if values.get("seed") and "seed" not in used:
        problem = "does nothing, since the command has no {seed}. Pass it on, as in --seed {seed}."
        raise SettingError("seed", problem, origins)
    return dataclasses.replace(command, args=args, dir=command.dir or _directory(command, origins))


def keys_that_apply(tree: dict[str, Any]) -> dict[str, Any]:
    """A config's tree without what is about a model, if it has a command, and else without that section."""
    if tree["command"] is None:
        return {key: value for key, value in tree.items() if key != "command"}
    trainer = {name: value for name, value in tree["trainer"].items() if _applies(f"trainer.{name}")}
    return {key: tree[key] for key in _SECTIONS} | {"trainer": trainer}


def _applies(key: str) -> bool:
    return key.partition(".")[0] in _SECTIONS or key in ("trainer", *_TRAINER_KEYS)


def _split(text: str, key: str) -> list[str]:
    """Into words, by a shell's quoting alone."""
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise SettingError(key, f"cannot be split into words: {error}. Mend its quotes, or give a list.") from None
    if syntax := next((word for word in words if _SHELL_SYNTAX.fullmatch(word) and word in text.split()), None):
        raise SettingError(key, f"has {syntax}, but no shell reads it. Put the steps in a script, and run that.")
    return [os.path.expanduser(word) if word.startswith("~/") else word for word in words]


def _templates(section: dict[str, Any]) -> list[str]:
    templates = [section.get(key.removeprefix("command.")) for key in TEMPLATE_KEYS]
    return [str(text) for _, text in leaves([list(each) if isinstance(each, tuple) else each for each in templates])]


def _placeholders(section: dict[str, Any]) -> set[str]:
    return {match["name"] for text in _templates(section) for match in PLACEHOLDER.finditer(text) if match["name"]}


def _as_typed(name: str, value: Any, origins: Origins) -> Any:
    """Scripts differ in how they spell true and false, so `False` and `no` reach them as they were written."""
    origin = origin_of(f"command.args.{name}", origins)
    if origin.several:
        raise SettingError(name, f"is given several values. {ONE_VALUE}")
    return origin.text if isinstance(value, bool) and origin.text not in (None, "true", "false") else value


def _directory(command: CommandSettings, origins: Origins) -> str:
    """Beside the config file if the script is there, and else the working directory."""
    origin = origin_of("command.run", origins)
    relative = [word for word in command.words("run") if not os.path.isabs(word)]
    is_beside = not origin.place or any(os.path.isfile(origin.folder / word) for word in relative)
    return os.path.abspath(origin.folder if is_beside else Path.cwd())
