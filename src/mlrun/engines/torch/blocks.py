"""The repeated parts of a model, such as a transformer's layers, which are sharded or recomputed one at a time."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch

from mlrun.engines.torch.patching import assigned
from mlrun.errors import suggest
from mlrun.settings import SettingError

# Is given a block's path, the block's own call, and that call's arguments.
Wrapper = Callable[..., Any]


def is_within(path: str, block: str) -> bool:
    return path == block or path.startswith(f"{block}.")


def default_blocks(items: Collection[str], sizes: Mapping[str, int]) -> list[str]:
    """The outermost `items` of lists of modules, given each parameter's size. One with most of the model is opened."""

    def size_of(item: str) -> int:
        return sum(size for path, size in sizes.items() if is_within(path, item))

    def is_opened(item: str) -> bool:
        return 2 * size_of(item) > sum(sizes.values()) and any(each.startswith(f"{item}.") for each in items)

    return [item for item in _outermost([item for item in items if not is_opened(item)]) if size_of(item)]


def checkpointed_blocks(setting: bool | Sequence[str], paths: Collection[str], default: Sequence[str]) -> list[str]:
    """The blocks that `engine.activation_checkpointing` picks among the `paths` of all modules."""
    if isinstance(setting, bool):
        if setting and not default:
            raise SettingError("engine.activation_checkpointing", "needs a model that has submodules with parameters.")
        return list(default) if setting else []
    for pattern in setting:
        if not any(fnmatchcase(path, pattern) for path in paths):
            hint = suggest(pattern, _outermost(paths) + list(default[:4]), "modules")
            raise SettingError("engine.activation_checkpointing", f"has '{pattern}', which matches no module. {hint}")
    return _outermost([path for path in paths if any(fnmatchcase(path, pattern) for pattern in setting)])


@contextlib.contextmanager
def wrapped(blocks: Mapping[str, torch.nn.Module], wrapper: Wrapper) -> Iterator[None]:
    """Sends each call of a block through `wrapper`, as `Module.compile` does, so that no class or name changes."""
    with contextlib.ExitStack() as stack:
        for path, block in blocks.items():
            call = functools.partial(wrapper, path, block._compiled_call_impl or block._call_impl)
            stack.enter_context(assigned(block, _compiled_call_impl=call))
        yield


def _outermost(paths: Collection[str]) -> list[str]:
    known = set(paths)
    return [path for path in paths if not any(path[:end] in known for end, mark in enumerate(path) if mark == ".")]
