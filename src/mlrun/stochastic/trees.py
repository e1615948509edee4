"""Nested lists, tuples and dicts. Anything else, an array included, is a leaf; lists and tuples nest alike."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

CONTAINERS = (list, tuple, dict)


def items(tree: Any) -> Iterable[tuple[Any, Any]]:
    return tree.items() if isinstance(tree, dict) else enumerate(tree)


def rebuilt(like: Any, children: Iterable[Any]) -> Any:
    if isinstance(like, dict):
        return dict(zip(like, children, strict=True))
    if isinstance(like, list):
        return list(children)
    return like._make(children) if hasattr(like, "_make") else tuple(children)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, CONTAINERS):
        return function(tree)
    return rebuilt(tree, [map_leaves(function, child) for _, child in items(tree)])


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, CONTAINERS):
        for _, child in items(tree):
            yield from leaves(child)
    else:
        yield tree


def in_key_order(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: in_key_order(tree[key]) for key in sorted(tree, key=repr)}
    return rebuilt(tree, map(in_key_order, tree)) if isinstance(tree, CONTAINERS) else tree


def filled(tree: Any, value: Any) -> Any:
    return map_leaves(lambda _: value, tree) if isinstance(tree, CONTAINERS) else value


def same_level(one: Any, other: Any) -> bool:
    """Whether two containers have the same keys or length."""
    if isinstance(one, dict):
        return isinstance(other, dict) and one.keys() == other.keys()
    return isinstance(one, list | tuple) and isinstance(other, list | tuple) and len(one) == len(other)


def nests_alike(one: Any, other: Any) -> bool:
    if not isinstance(one, CONTAINERS) and not isinstance(other, CONTAINERS):
        return True
    return same_level(one, other) and all(nests_alike(child, other[key]) for key, child in items(one))


def add(one: Any, other: Any) -> Any:
    """The sum, leaf by leaf. None stands for no gradient."""
    if one is None or other is None:
        return other if one is None else one
    if not isinstance(one, CONTAINERS) and not isinstance(other, CONTAINERS):
        shapes = getattr(one, "shape", ()), getattr(other, "shape", ())
        if all(shapes) and tuple(shapes[0]) != tuple(shapes[1]):  # they might broadcast, to a wrong sum
            raise ValueError(f"shapes {tuple(shapes[0])} and {tuple(shapes[1])}")
        return one + other
    if not same_level(one, other):
        raise ValueError(f"{outline(one)} and {outline(other)}")
    return rebuilt(one, [add(child, other[key]) for key, child in items(one)])


def outline(tree: Any) -> str:
    """The nesting without the values, for a message."""
    return repr(filled(tree, ...)).replace("Ellipsis", "_")[:200] if isinstance(tree, CONTAINERS) else "one value"
