"""A run's config.yaml as flat keys, for commands that must run none of its code."""

import contextlib
import logging
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mlrun.errors import InputError

log = logging.getLogger(__name__)


def read_config(folder: Path) -> dict[str, Any]:
    """As plain values, so that nothing in it is resolved or imported. Empty, with a notice, if it is damaged."""
    from mlrun.config.files import read_tree

    path = folder / "config.yaml"
    with contextlib.suppress(InputError):
        if os.path.isfile(path):
            return dict(_flat("", read_tree(path)))
    log.warning("%s is missing or damaged, so its keys are left blank.", path)
    return {}


def _flat(prefix: str, tree: dict[Any, Any]) -> Iterable[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _flat(f"{prefix}{key}.", value)
        else:
            yield f"{prefix}{key}", value
