"""Merges the defaults, a config file and the overrides, in that order."""

import copy
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlrun.config.command import TEMPLATE_KEYS, argument_name, set_argument
from mlrun.config.environment import check_values
from mlrun.config.files import CONF_DIR, MAX_DEPTH, MAX_INCLUSIONS, Layer, read_layer
from mlrun.config.interpolation import children, place_in
from mlrun.config.options import PLUGIN_GROUPS, is_option, option_class
from mlrun.config.overrides import Override, parse_overrides
from mlrun.config.search import GROUPS, SearchPath, find_config
from mlrun.config.spelling import keep_spelling
from mlrun.data.holdout import RULES, with_first_rules
from mlrun.errors import InputError, suggest
from mlrun.settings import ONE_VALUE, Origin, Origins, SettingError, join_key, origin_of


@dataclass
class Composition:
    """A config so far: not yet interpolated or checked."""

    search: SearchPath
    tree: dict[str, Any] = field(default_factory=dict)
    origins: dict[str, Origin] = field(default_factory=dict)
    _picked: dict[str, str] = field(default_factory=dict)  # the option file behind each group
    _included: int = 0

    def to_json(self) -> dict[str, Any]:
        """The composition as a sweep's plan stores it: JSON that does not depend on the working directory."""
        origins = {key: [o.place, str(o.folder.absolute()), o.text, o.several] for key, o in self.origins.items()}
        # A sweep's later trials read the environment again, and so can notice that it has changed.
        checks = check_values(re.findall(r"\$\{\s*oc\.env\s*:\s*(\w+)", str(self.tree)))
        return {
            "tree": self.tree,
            "origins": origins,
            "picked": self._picked,
            "environment": checks,
            "numbered": list(_numbered_keys(self.tree)),
            "data_rules": RULES,
        }

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Composition":
        origins = {key: _stored_origin(*fields) for key, fields in stored["origins"].items()}
        tree = {"environment": stored.get("environment", {})} | stored["tree"]
        tree = tree if "data_rules" in stored else with_first_rules(tree)
        return cls(
            SearchPath(), _with_numbered_keys(tree, set(stored.get("numbered", ()))), origins, dict(stored["picked"])
        )

    def option(self, group: str) -> object:
        """The name of the group's option, or None for a `_target_`."""
        section = self.tree.get(group)
        return section.get("name") if isinstance(section, dict) and "_target_" not in section else None

    def include(self, path: Path, group: str = "", hydra_overrides: Sequence[str] = ()) -> None:
        """Merges a file, and those in its defaults list. `group` is the one that it is an option of, if any."""
        self._included += 1
        if self._included > MAX_INCLUSIONS:
            raise InputError(f"{path} leads back to itself, or through over {MAX_INCLUSIONS} files. Simplify it.")
        layer = read_layer(path)
        if "defaults" in layer.tree or hydra_overrides or layer.package not in (None, "_global_", "_group_", group):
            from mlrun.config.defaults_list import expand

            layers = expand(path, group, self.search, hydra_overrides)
        else:
            layers = [layer.under("" if layer.package == "_global_" else group)]
        for each in layers:
            self.merge(each, within=group)

    def merge(self, layer: Layer, within: str = "") -> None:
        names_experiment = "experiment" in layer.tree and not within
        if names_experiment and (path := self._option_file("experiment", layer.tree["experiment"], layer.origins)):
            self.include(path)
        for name, value in layer.tree.items():
            if name == "experiment":
                continue
            if name in GROUPS and name != within:
                value = self._enter(name, value, layer.origins)
            if isinstance(value, dict) and isinstance(self.tree.get(name), dict):
                _merge(self.tree[name], value)
            elif value is not None or not isinstance(self.tree.get(name), dict):  # an empty section sets nothing
                self.tree[name] = copy.deepcopy(value)
        self.origins |= layer.origins

    def override(self, overrides: Sequence[Override]) -> None:
        """As in Hydra, options are picked before their keys are set, in whatever order they were typed."""
        trainer = self.tree.get("trainer")
        # A saved config spells out its one whole-batch microbatch, which must follow the batch to a new size.
        unsplit = isinstance(trainer, dict) and trainer.get("microbatch_size", 0) == trainer.get("batch_size")
        if unsplit and any(each.key == "trainer.batch_size" for each in overrides):
            del self.tree["trainer"]["microbatch_size"]
        for each in sorted(overrides, key=lambda each: _precedence(each.key)):
            *sections, name = parts = each.key.split(".")
            if len(parts) > MAX_DEPTH:
                raise SettingError(parts[0], f"is nested more than {MAX_DEPTH} deep.")
            if argument := argument_name(each.key, self.tree.get("command")):
                set_argument(self.tree["command"], argument, each, self.origins)
            elif each.remove or any(part.isdecimal() for part in parts):
                self._edit(each, sections, name)
            elif each.typed and each.value is None and isinstance(self.tree.get(each.key), dict):
                raise SettingError(name, f"is a section, so it cannot be null. Set its keys, as in {name}.KEY=VALUE.")
            else:
                self.merge(Layer({name: each.value}, {name: each.origin}).under(".".join(sections)))
            # Or a list's items would keep the text and folder of the list that it replaces.
            if isinstance(each.value, list):
                self._drop_origins_under(each.key)

    def _edit(self, override: Override, sections: list[str], name: str) -> None:
        """Removes a key, or sets one by way of a list's index."""
        holder: Any = self.tree
        if len(sections) == 2:
            self._spell_out(*sections)
        try:
            for section in sections:
                holder = holder[place_in(holder, section)]
            place = place_in(holder, name)
            if override.remove:
                held = self._picked.get(override.key, holder[place])
                if override.value is not None and override.value != held:
                    problem = f"is {held}, not {override.value}. Write ~{override.key} to remove it anyway."
                    raise SettingError(override.key, problem)
                del holder[place]
            else:
                holder[place], self.origins[override.key] = override.value, override.origin
        except SettingError:
            raise
        except (LookupError, ValueError, TypeError):
            raise SettingError(override.key, "is not in this config. `mlrun config` shows what is.") from None

    def _spell_out(self, group: str, name: str) -> None:
        """Puts an option's default list into the tree, where no file has set it, so that an index can reach it."""
        if is_option(group, option := self.option(group)):
            default = getattr(option_class(group, option), name, None)
            if isinstance(default, tuple):
                self.tree[group].setdefault(name, list(default))

    def _enter(self, group: str, value: Any, origins: Origins) -> dict[str, Any]:
        """Swaps in the option that `value` names, if that is another one, and returns the keys to set on it."""
        current = self.tree.get(group, {})
        if isinstance(value, str):
            if value != self._picked.get(group):
                self._swap(group, value, origins)
            return {}
        if not isinstance(value, dict | None):
            raise SettingError(group, "must be the name of an option, or a section of keys.", origins)
        keys = dict(value or {})
        if "_target_" in keys:
            if keys["_target_"] != current.get("_target_"):
                self._clear(group)
        elif "name" in keys and ("_target_" not in current or self.search.has_option(group, keys["name"])):
            option = keys.pop("name")
            if group not in self._picked or option not in (current.get("name"), self._picked[group]):
                self._swap(group, option, origins)
        return keys

    def _swap(self, group: str, option: Any, origins: Origins) -> None:
        if option == "???":  # left for a later file or an override to pick
            self._clear(group)
            self.tree[group]["name"] = option
            return
        path = self._option_file(group, option, origins)
        self._clear(group)
        if path:
            self.include(path, group)
        if not isinstance(self.tree[group], dict):
            raise InputError(f"{path} is an option of {group}, so it must make {group} a section of keys.")
        self._picked[group] = option
        if "_target_" not in self.tree[group]:
            self.tree[group].setdefault("name", option)

    def _clear(self, group: str) -> None:
        self.tree[group] = {}
        self._picked.pop(group, None)
        self._drop_origins_under(group)

    def _drop_origins_under(self, key: str) -> None:
        self.origins = {name: origin for name, origin in self.origins.items() if not name.startswith(f"{key}.")}

    def _option_file(self, group: str, option: Any, origins: Origins) -> Path | None:
        """The file of an option, which a plugin's need not have."""
        if self.search.has_option(group, option):
            return self.search.find(f"{group}/{option}")
        origin = origin_of(f"{group}.name", origins)
        hint = ONE_VALUE if origin.several else suggest(option, self.search.options(group), "options")
        if group in PLUGIN_GROUPS and hint.startswith("The options"):
            hint += " If it is a plugin's, install that package."
        raise SettingError(group, f"has no option '{option}'. {hint}", {group: origin})


def compose(conf: str | None, arguments: Sequence[str | Override] = ()) -> Composition:
    path = None if conf is None else find_config(conf)
    search = search_beside(path)
    overrides = parse_overrides(arguments)
    for_hydra = [each for each in overrides if path and _is_user_group(each.key, search)]
    ours = [each for each in overrides if each not in for_hydra]
    picks, keys = ([each for each in ours if (_precedence(each.key) < 2) == side] for side in (True, False))

    def picked(*defaults: str) -> Composition:
        composition = Composition(search)
        for name in defaults:
            composition.include(CONF_DIR / name)
        if path:
            composition.include(path, hydra_overrides=[each.typed or f"{each.key}={each.value}" for each in for_hydra])
            if path.name == "config.yaml" and path.with_name("run.json").exists():
                composition.tree = with_first_rules(composition.tree)
        composition.override(picks)
        return composition

    # Which defaults lie underneath depends on the data and the model, which only composing shows.
    composition = picked("config.yaml")
    if composition.option("data") == "table" or composition.option("model") == "tabular":
        from mlrun.data.table.schema import DETECTED

        tabular = picked("config.yaml", "tabular.yaml")
        if tabular.option("model") == "tabular":
            composition = tabular
            if composition.option("data") == "table":
                composition.tree["data"].setdefault("detect", list(DETECTED))
    composition.override(keys)
    if composition.tree.get("command"):
        keep_spelling(composition.tree, "", composition.origins)
    return composition


def search_beside(path: Path | None) -> SearchPath:
    return SearchPath(path.absolute().parent if path and not path.is_relative_to(CONF_DIR) else None)


def picks_a_file(key: str, search: SearchPath) -> bool:
    """Whether setting this key may read a config file. No other override does."""
    return _precedence(key) < 2 or _is_user_group(key, search)


def _stored_origin(place: str, folder: str, *rest: Any) -> Origin:
    """A shipped file is known by its place, which must follow mlrun to wherever it is installed now."""
    # The paths in a user's file start beside it, and those in a shipped one at the working directory.
    if os.path.isabs(place) and "/conf/" in place and os.path.dirname(place) != folder:
        place = f"{CONF_DIR}/{place.rpartition('/conf/')[2]}"
    return Origin(place, Path(folder), *rest)


def _is_user_group(key: str, search: SearchPath) -> bool:
    """A group of the user's own, or one that is put elsewhere with @, is Hydra's to swap."""
    return key not in (*GROUPS, "experiment") and search.is_group(key.partition("@")[0])


def _precedence(key: str) -> int:
    if key in TEMPLATE_KEYS:  # which decide what the other keys mean
        return -1
    group, _, rest = key.partition(".")
    return 0 if group == "experiment" else 1 if group in GROUPS and rest in ("", "name", "_target_") else 2


def _merge(tree: dict[str, Any], keys: dict[str, Any]) -> None:
    for name, value in keys.items():
        old = tree.get(name)
        # Another class does not take the arguments of the one that it replaces.
        if isinstance(value, dict) and isinstance(old, dict) and value.get("_target_") in (None, old.get("_target_")):
            _merge(old, value)
        else:
            tree[name] = copy.deepcopy(value)


def _numbered_keys(value: Any, key: str = "") -> Iterator[str]:
    """The keys that are whole numbers, which JSON turns into text."""
    if not isinstance(value, dict | list):
        return
    for name, item in children(value):
        if isinstance(value, dict) and type(name) is int:
            yield join_key(key, name)
        yield from _numbered_keys(item, join_key(key, name))


def _with_numbered_keys(value: Any, numbered: set[str], key: str = "") -> Any:
    """A copy in which the keys in `numbered` are whole numbers again."""
    if isinstance(value, list):
        return [_with_numbered_keys(item, numbered, join_key(key, index)) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    items = ((name, join_key(key, name), item) for name, item in value.items())
    return {int(name) if at in numbered else name: _with_numbered_keys(item, numbered, at) for name, at, item in items}
