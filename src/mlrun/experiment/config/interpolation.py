"""`${...}` in configs. OmegaConf resolves all but `${data:...}` and `${run:...}`, which wait for the data and the run.

Until then each waits between two private-use characters, so that it cannot be confused with a user's own text.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from mlrun.errors import suggest
from mlrun.experiment.config.files import MAX_BYTES, MAX_VALUES
from mlrun.settings import Origins, SettingError, join_key

LATE = ("data:input_shape", "data:num_outputs", "run:dir")
_WAITING = re.compile("\ue000([a-z_:]+)\ue001")
_REFERENCE = re.compile(r"\$\{\s*([^${}:]+?)\s*\}")
_MAX_REFERENCES = 2_000


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, join_key(key, name))
    else:
        yield key, value


def map_text(value: Any, change: Callable[[str], Any]) -> Any:
    if isinstance(value, dict):
        return {name: map_text(item, change) for name, item in value.items()}
    if isinstance(value, list):
        return [map_text(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def resolve(tree: dict[str, Any], origins: Origins) -> dict[str, Any]:
    flat = dict(leaves(tree))
    for key, value in flat.items():
        if value == "???":
            raise SettingError(key, f"is ???, so it must be given. Add {key}=VALUE.", origins)
    if not any(isinstance(value, str) and "${" in value for value in flat.values()):
        return tree
    _refuse_runaways(flat, origins)
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException

    for source in ("data", "run"):
        OmegaConf.register_new_resolver(source, lambda name, source=source: _wait(f"{source}:{name}"), replace=True)
    try:
        return OmegaConf.to_container(OmegaConf.create(tree), resolve=True)  # type: ignore[return-value]
    except (OmegaConfBaseException, RecursionError) as error:
        cause = str(error).splitlines()[0].rstrip(".")
        key = re.sub(r"\[(\d+)\]", r".\1", getattr(error, "full_key", None) or "An interpolation")
        raise SettingError(key, f"cannot be resolved: {cause}. For the text itself, write \\${{.", origins) from error


def _wait(name: str) -> str:
    if name not in LATE:
        raise ValueError(f"there is no ${{{name}}}. {suggest(name, LATE)}")
    return f"\ue000{name}\ue001"


def _refuse_runaways(flat: dict[str, Any], origins: Origins) -> None:
    """OmegaConf resolves a reference again each time it meets it, so a few lines can take for ever."""
    budget = {"references": _MAX_REFERENCES, "values": MAX_VALUES + len(flat), "characters": 4 * MAX_BYTES}

    def visit(key: str, trail: tuple[str, ...]) -> None:
        if key in trail or len(trail) > 20:
            raise SettingError(trail[0], "refers to itself, or through more than 20 others. Break the chain.", origins)
        value = flat[key]
        references = _REFERENCE.findall(value) if isinstance(value, str) else []
        for name, cost in zip(budget, (len(references), 1, len(str(value))), strict=True):
            budget[name] -= cost
            if budget[name] < 0:
                raise SettingError((*trail, key)[0], f"expands to too many {name}. Simplify it.", origins)
        for reference in references:
            name = re.sub(r"\[(\w+)\]", r".\1", reference)
            dots = len(name) - len(name.lstrip("."))
            name = ".".join([*key.split(".")[:-dots], name[dots:]])
            for other in [name] if name in flat else [each for each in flat if each.startswith(f"{name}.")]:
                visit(other, (*trail, key))

    for key in flat:
        visit(key, ())


def is_waiting(value: Any) -> bool:
    return isinstance(value, str) and _WAITING.search(value) is not None


def escape(text: str) -> str:
    """The text as OmegaConf must be given it to read it back unchanged."""
    return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + "\\${", text)


def as_written(tree: Any) -> Any:
    """A resolved tree as a config file would hold it."""
    return map_text(tree, lambda text: _WAITING.sub(r"${\1}", escape(text)))


def fill_in(tree: Any, known: Mapping[str, Any], key: str) -> Any:
    def look_up(name: str) -> Any:
        if name not in known:
            raise SettingError(key, f"uses ${{{name}}}, which is not known until the data is loaded.")
        return known[name]

    def fill(text: str) -> Any:
        whole = _WAITING.fullmatch(text)
        return look_up(whole[1]) if whole else _WAITING.sub(lambda match: str(look_up(match[1])), text)

    return map_text(tree, fill)
