"""How values from environment variables are stored in a run's config.

Text that mlrun only passes on may be a secret, so it is saved as the reference, with a check value by which a change
is noticed. Numbers, and text that mlrun itself acts on or must write down, are saved as they were read.
"""

import logging
import os
import re
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from mlrun.config.interpolation import DEFERRED, Written, is_deferred, leaves, map_leaves, place_in, written
from mlrun.config.resolving import Resolved, variable_of, with_variables
from mlrun.redaction import is_secret, keep_private, named_like_a_secret
from mlrun.runs import notes
from mlrun.settings import Origins, SettingError, join_key, origin_of

log = logging.getLogger(__name__)

_PASSED_ON = re.compile(
    r"(vars|sweep\.(params|cases)|engine\.(trainer_args|callbacks))\..*|command\.(run|resume|args).*"
    r"|data\.(\w*path|root|mirror)|engine\.(python|sdk)|trackers\.(project|entity|group|repo|experiment)"
)
_NAMES_CODE = re.compile(r"(?!vars\.).*\._target_|metrics(\.\d+)?\.name")
_SHELL_LINE = re.compile(r"launcher\.setup(\.\d+)?")
_SHELL_QUOTING = re.compile(r"""\\.|"(?:\\.|[^"\\])*"?|'[^']*'|(')[^']*""", re.DOTALL)

_warned: set[tuple[str, int]] = set()


@dataclass(frozen=True)
class References:
    """By key: the value that was read, and what is saved in its place."""

    kept: dict[str, tuple[Any, Written]] = field(default_factory=dict)
    variables: frozenset[str] = frozenset()

    def restored(self, tree: Any, key: str = "") -> Any:
        """The tree with the references back in it, wherever the value is still the one that was read."""
        value, reference = self.kept.get(_listed(key), (None, None))
        if reference is not None and tree == value:
            return reference
        if isinstance(tree, dict):
            return {name: self.restored(item, join_key(key, name)) for name, item in tree.items()}
        if isinstance(tree, list):
            return [self.restored(item, join_key(key, index)) for index, item in enumerate(tree)]
        return written(tree) if is_deferred(tree) else tree


def defer_to_shell(resolved: Resolved) -> Resolved:
    """A job's script is kept beside its run, so in `launcher.setup` it is the job's shell that reads a variable."""
    symbolic = {inner: each for key, value in resolved.symbolic.items() for inner, each in leaves(value, key)}
    lines = {key: text for key, text in symbolic.items() if _SHELL_LINE.fullmatch(key) and is_deferred(text)}
    if not lines:
        return resolved
    tree = map_leaves(resolved.tree, lambda key, value: _for_shell(lines[key]) if key in lines else value)
    variables = {key: names for key, names in resolved.variables.items() if not _SHELL_LINE.fullmatch(key)}
    return Resolved(tree, resolved.symbolic, variables)


def _for_shell(line: str) -> str:
    def expansion(match: re.Match[str]) -> str:
        name, before = variable_of(match[1]), list(_SHELL_QUOTING.finditer(line[: match.start()]))
        in_single_quotes = before and before[-1][1]
        return match[0] if name is None else f"""'"${{{name}:?}}"'""" if in_single_quotes else f"${{{name}:?}}"

    return DEFERRED.sub(expansion, line)


def find_references(resolved: Resolved, checked: dict[str, Any], origins: Origins) -> References:
    """The values to store as references. In `checked`, the validated tree, text may now be a number or a full path."""
    final = {_listed(key): value for key, value in leaves(checked)}
    owners = tuple(key.removesuffix("_target_") for key in final if key.endswith("._target_"))
    kept: dict[str, tuple[Any, Written]] = {}
    variables: set[str] = set()
    for outer, names in resolved.variables.items():
        for key, symbolic in leaves(resolved.symbolic[outer], outer):
            listed, value = _listed(key), _value_at(checked, key, final)
            texts = [each for _, each in leaves(value) if isinstance(each, str)]
            used = names if isinstance(symbolic, Written) else _variables_in(symbolic)
            if not texts or not used:
                continue
            if _is_passed_on(listed, owners):
                kept[listed] = value, _anchored(symbolic, value, key, origins)
                variables |= used
            elif secret := next(filter(is_secret, sorted(used)), None):
                raise SettingError(
                    key, f"is written into the run's folder, so it cannot hold the secret in {secret}.", origins
                )
    keep_private(variables)
    return References(kept, frozenset(variables))


def _listed(key: str) -> str:
    """The key without a first index, since one metric or tracker may be given with no list around it."""
    return re.sub(r"^(metrics|trackers)\.0\.", r"\1.", key)


def _value_at(tree: dict[str, Any], key: str, flat: dict[str, Any]) -> Any:
    if _listed(key) in flat:
        return flat[_listed(key)]
    value: Any = tree
    try:
        for name in key.split("."):
            value = value[place_in(value, name)]
    except (LookupError, TypeError, ValueError):  # an option's name, which has become a section
        return None
    return value


def _variables_in(symbolic: Any) -> set[str]:
    return {name for each in DEFERRED.findall(str(symbolic)) if (name := variable_of(each))}


def _is_passed_on(key: str, owners: tuple[str, ...]) -> bool:
    if _NAMES_CODE.fullmatch(key):
        return False
    return key.startswith(owners) or bool(_PASSED_ON.fullmatch(re.sub(r"^trackers\.\d+", "trackers", key)))


def _anchored(symbolic: str, value: Any, key: str, origins: Origins) -> Written:
    """The reference, with a relative path made absolute, or it would start at the saved config's folder."""
    read = with_variables(symbolic)
    if isinstance(symbolic, Written) or value == read or read.startswith(("/", "~/")):
        return written(symbolic)
    return written(f"{origin_of(key, origins).folder.absolute()}/{symbolic}")


def check_values(names: Iterable[str]) -> dict[str, int]:
    """Sixteen bits of each variable: enough to notice a change. A credential has none, and may change freely."""
    checked = [name for name in sorted(names) if name in os.environ and not is_secret(name)]
    return {name: zlib.crc32(os.fsencode(os.environ[name])) >> 16 for name in checked if not named_like_a_secret(name)}


def warn_of_changes(saved: Mapping[str, Any], resolved: Resolved) -> None:
    for name, now in check_values(set().union(*resolved.variables.values())).items():
        if saved.get(name, now) != now:
            _warn_once(name, now)


def _warn_once(name: str, now: int) -> None:
    """Warns once in a process, since a resume reads its config again. Every run that it concerns keeps the note."""
    note = f"The environment variable {name} has changed since this config was saved, so the results may too."
    if (name, now) in _warned:
        notes.repeat([note])
    else:
        _warned.add((name, now))
        log.warning("%s", note)
