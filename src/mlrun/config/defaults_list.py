"""Hydra's defaults lists: which files make up a config, in what order, and where each one's keys go.

Hydra works out the list; the files are read and merged here, so that every file gets the same reader and errors, and
so that swapping a group can drop the old option's keys, which Hydra's merge would keep.
"""

import re
import threading
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from hydra.core.config_search_path import SearchPathElement
from hydra.core.global_hydra import GlobalHydra
from hydra.core.object_type import ObjectType
from hydra.core.plugins import Plugins
from hydra.errors import HydraException
from hydra.initialize import initialize
from hydra.plugins.config_source import ConfigResult, ConfigSource
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mlrun.config.files import MAX_INCLUSIONS, Layer, read_layer
from mlrun.config.search import GROUPS, SearchPath
from mlrun.errors import InputError

_HYDRA = threading.Lock()  # its state is global
_PRIMARY = "_mlrun_primary_"


class _Header(dict[str, Any]):
    """Hydra reads a file once, but its header each time that it includes it, so this is where those can be counted."""

    reads: ClassVar[int] = 0

    def __getitem__(self, name: str) -> Any:
        _Header.reads += 1
        if _Header.reads > MAX_INCLUSIONS:
            raise RecursionError
        return super().__getitem__(name)


class _Source(ConfigSource):
    """Shows Hydra each file's defaults list and header, and keeps the rest."""

    search: ClassVar[SearchPath]
    primary: ClassVar[tuple[str, Path]]
    layers: ClassVar[dict[str, list[Layer]]]

    @staticmethod
    def scheme() -> str:
        return "mlrun"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return not _is_hydras_config(config_path) and self.search.is_group(config_path)

    def is_config(self, config_path: str) -> bool:
        return self._find(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._find(config_path)
        assert path is not None
        layer = read_layer(path)
        is_experiment = path.parent.name == "experiment"
        entries, self.layers[config_path] = _split_defaults(path, layer, is_experiment or "/" not in config_path)
        header = _Header(package=layer.package or ("_global_" if is_experiment else None))
        return ConfigResult(self.provider, str(path), OmegaConf.create({"defaults": entries}), header)

    def _find(self, config_path: str) -> Path | None:
        if config_path == self.primary[0]:
            return self.primary[1]
        if _is_hydras_config(config_path):
            return None
        # A user's digits_mlp.yaml may extend the shipped experiment of that name.
        return self.search.find(config_path, self.primary[1]) or self.search.find(
            f"experiment/{config_path}", self.primary[1]
        )

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        return self.search.options(config_path)


def _is_hydras_config(config_path: str) -> bool:
    return config_path.split("/")[0] == "hydra"


def _split_defaults(path: Path, layer: Layer, top_level: bool) -> tuple[list[Any], list[Layer]]:
    """The entries left for Hydra, and the file's layers. Picks from mlrun's own groups become a layer."""
    entries = layer.tree.pop("defaults", None) or []
    if not isinstance(entries, list):
        raise InputError(f"{layer.origins['defaults'].place}: defaults must be a list, each entry after a dash.")
    left, before, after = [], Layer({}), Layer({})
    for index, entry in enumerate(entries):
        key, option = next(iter(entry.items())) if isinstance(entry, dict) and len(entry) == 1 else ("", None)
        group = re.sub(r"^(override )?/?", "", key)
        if group in GROUPS and isinstance(option, str) and (top_level or layer.package == "_global_"):
            picks = after if "_self_" in left else before
            picks.tree[group], picks.origins[group] = option, layer.origins[f"defaults.{index}"]
        elif entry not in ("config", "/config") or path.with_name("config.yaml").exists():
            left.append(entry)  # the shipped `config` is always underneath
    # A pick after `_self_` wins over the file's own `name`, but must not wipe the keys that the file sets.
    return left, [before, after, layer, after]


def expand(path: Path, group: str, search: SearchPath, overrides: Sequence[str]) -> list[Layer]:
    """The layers of a file with a defaults list. `group` is the one that the file is an option of, if any."""
    name = f"{group}/{_PRIMARY}" if group else _PRIMARY
    with _HYDRA, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        _Source.search, _Source.primary, _Source.layers, _Header.reads = search, (name, path), {}, 0
        Plugins.instance().register(_Source)
        try:
            listed = _compute(name, overrides)
        except (HydraException, OmegaConfBaseException, ValueError) as error:
            cause = str(error).partition("Config search path")[0].replace(_PRIMARY, path.stem)
            raise InputError(f"{path}: its defaults list cannot be followed. {' '.join(cause.split())}") from error
        except RecursionError:
            raise InputError(
                f"{path}: its defaults list leads back to itself, or through over {MAX_INCLUSIONS} files. Simplify it."
            ) from None
        own = [entry for entry in listed if entry.config_path in _Source.layers]
        return [layer.under(entry.package) for entry in own for layer in _Source.layers[entry.config_path]]


def _compute(name: str, overrides: Sequence[str]) -> list[Any]:
    outer = GlobalHydra.instance().hydra  # the caller may be a Hydra application itself
    GlobalHydra.instance().clear()
    try:
        with initialize(config_path=None, version_base="1.3"):
            loader: Any = GlobalHydra.instance().config_loader()
            path = loader.get_search_path()
            path.get_path().insert(0, SearchPathElement("mlrun", "mlrun://"))
            return type(loader)(path).compute_defaults_list(name, list(overrides), RunMode.RUN).defaults
    finally:
        GlobalHydra.instance().hydra = outer
