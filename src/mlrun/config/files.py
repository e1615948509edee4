"""Config files as people save them, read into plain values that remember their lines, and written back."""

import contextlib
import copy
import functools
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from mlrun.config.interpolation import Spelt
from mlrun.data.decoding import find_encoding, warn_if_not_unicode
from mlrun.errors import InputError
from mlrun.settings import Origin, join_key

MAX_BYTES = 2**20
MAX_VALUES = 20_000  # with every alias expanded
MAX_DEPTH = 32
MAX_INCLUSIONS = 200

_PACKAGE = Path(__file__).parents[1]
# An editable install reads the checkout's conf/, and so sees edits to it.
CONF_DIR = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parents[1] / "conf"

_WORDS: dict[str, Any] = {"": None, "~": None, "null": None, ".inf": math.inf, "-.inf": -math.inf, ".nan": math.nan}
_WORDS |= dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
# Unlike YAML 1.1: 1e-3 is a number, and 010 and 1:30 are text.
_INTEGER = re.compile(r"[-+]?(0|[1-9](_?[0-9]){0,99})")
_FLOAT = re.compile(r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)")
_TAGS = {f"tag:yaml.org,2002:{kind}" for kind in ("str", "seq", "map", "int", "float", "bool", "null")}
_NUMBERED = re.compile(r"0|-?[1-9][0-9]{0,17}")
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
# A file name that is not UTF-8 is saved with escapes from \uDC80, which libyaml refuses. Private characters stand in.
_ESCAPE, _STAND_IN = r"\uDC", r"\U0010FE"
_SURROGATES = {0x10FE00 + byte: 0xDC00 + byte for byte in range(256)}


@dataclass
class Layer:
    """The settings of one file or override, to be merged over those before."""

    tree: dict[str, Any]
    origins: dict[str, Origin] = field(default_factory=dict)
    package: str | None = None  # from a `# @package` header

    def under(self, package: str) -> "Layer":
        """The same settings, nested under a dotted key."""
        tree = self.tree
        if package.count(".") >= MAX_DEPTH:
            raise InputError(f"{package[:40]}... is nested more than {MAX_DEPTH} deep. Flatten it.")
        for name in filter(None, reversed(package.split("."))):
            tree = {name: tree}
        return Layer(tree, {join_key(package, key): origin for key, origin in self.origins.items()})


def read_layer(path: Path) -> Layer:
    folder = Path() if path.is_relative_to(CONF_DIR) else path.absolute().parent
    layer = _parse_once(_decode(path), path, folder)
    return Layer(copy.deepcopy(layer.tree), dict(layer.origins), layer.package)


def read_tree(path: Path) -> dict[str, Any]:
    """A file's values without their origins, and without caching."""
    return _parse(_decode(path), path, None).tree


def _parse(text: str, path: Path, folder: Path | None) -> Layer:
    """Without the `folder` that relative paths start at, no origins are kept."""
    if not text.strip():
        raise InputError(f"{path} is empty. Save the config again, or leave `conf` out to use the defaults.")
    root, reader = _compose(text, path), _Reader(path, folder)
    tree = {} if root is None else reader.value(root, "", 0)
    if not isinstance(tree, dict | None):
        raise InputError(f"{path} must hold keys and values, such as `seed: 0`, with a space after each colon.")
    header = re.match(r"(?:\s*#[^\n]*\n)*?\s*#\s*@package[ \t]+(\S+)", text[:1000])
    return Layer(tree or {}, reader.origins, header[1] if header else None)


_parse_once = functools.lru_cache(maxsize=64)(_parse)


def _compose(text: str, path: Path) -> yaml.Node | None:
    text = text.replace(_ESCAPE, _STAND_IN)
    try:
        _require_small(yaml.parse(text, _LOADER), path)
        return yaml.compose(text, _LOADER)
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise _syntax_error(path, text, error) from error


def _require_small(events: Iterable[yaml.Event], path: Path) -> None:
    """Before any nodes are built, since libyaml builds them by recursion and would overflow the stack."""
    depth = 0
    for count, event in enumerate(events):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH + 1:
            raise InputError(f"{path} is nested more than {MAX_DEPTH} deep. Flatten it.")
        if count > 4 * MAX_VALUES:  # a value has a key, and may have a start and an end
            raise InputError(f"{path} has more than the {MAX_VALUES:,} values that a config may have. Simplify it.")


def to_yaml(tree: dict[str, Any]) -> str:
    node = _Representer(sort_keys=False).represent_data(tree)
    if yaml.__with_libyaml__:
        with contextlib.suppress(UnicodeEncodeError):  # a file name that is not UTF-8
            return yaml.serialize(node, Dumper=yaml.CSafeDumper, allow_unicode=True, width=10_000)
    return yaml.serialize(node, Dumper=yaml.SafeDumper, allow_unicode=True, width=10_000)


def _decode(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path} is larger than the {MAX_BYTES:,} bytes that a config may have. Is it the right file?")
    encoding = "utf-8" if path.is_relative_to(CONF_DIR) else find_encoding(raw)
    if encoding is None:
        raise InputError(f"{path} is not text in an encoding that mlrun knows. Save it as UTF-8.")
    warn_if_not_unicode(path, raw, encoding, "save it as UTF-8")
    return re.sub(r"\r\n?", "\n", raw.decode(encoding)).removeprefix("\ufeff").removesuffix("\x1a")


def _syntax_error(path: Path, text: str, error: Exception) -> InputError:
    mark = getattr(error, "problem_mark", None)
    if mark is None:
        return InputError(f"{path} holds control characters, so it is no YAML file. Save it as UTF-8 text.")
    last = text.rstrip().count("\n")  # what is left open is only noticed past the end
    place = f"{path}, line {min(mark.line, last) + 1}"
    if "nesting depth" in str(error):  # libyaml looks ahead, and so may reach its own limit first
        return InputError(f"{path} is nested more than {MAX_DEPTH} deep. Flatten it.")
    if text[mark.index : mark.index + 1] == "\t":
        return InputError(f"{place}: YAML does not allow a tab here. Use spaces.")
    if "\xa0" in text:
        line = text[: text.index("\xa0")].count("\n") + 1
        return InputError(
            f"{path}, line {line}: it has a no-break space, as pasted text may. Type a plain space there."
        )
    cause = ", ".join(filter(None, (getattr(error, "context", ""), getattr(error, "problem", ""))))
    return InputError(f"{place}: not valid YAML ({cause}). Check the indentation, and put odd text in 'single quotes'.")


def _scalar(text: str) -> str:
    return text.translate(_SURROGATES).replace(_STAND_IN, _ESCAPE)


def _plain(text: str) -> Any:
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    # A name such as 12e345 is no number that a float can hold.
    return float(text) if _FLOAT.fullmatch(text) and abs(float(text)) < 1e308 else text


class _Reader:
    def __init__(self, path: Path, folder: Path | None) -> None:
        self._path, self._folder, self._count, self._size = path, folder, 0, 0
        self.origins: dict[str, Origin] = {}

    def value(self, node: yaml.Node, key: str, depth: int, named_at: yaml.Node | None = None) -> Any:
        self._count += 1
        if self._count > MAX_VALUES or depth > MAX_DEPTH:
            raise self._error(node, f"a config may have {MAX_VALUES:,} values, nested {MAX_DEPTH} deep. Simplify it.")
        if node.tag not in _TAGS:
            raise self._error(node, f"the tag {node.tag} is not supported. Write a plain value, or use _target_.")
        text = _scalar(node.value) if isinstance(node, yaml.ScalarNode) else None
        self._size += len(text or "")
        if self._size > MAX_BYTES:
            raise self._error(node, f"with its aliases, the config passes {MAX_BYTES:,} characters. Simplify it.")
        if key and self._folder is not None:
            self.origins[key] = Origin(self._place(named_at or node), self._folder, text)
        if isinstance(node, yaml.ScalarNode):
            return text if node.style else _plain(text or "")
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, f"{key}.{index}", depth + 1) for index, item in enumerate(node.value)]
        return self._mapping(node, key, depth)

    def _mapping(self, node: yaml.Node, key: str, depth: int) -> dict[Any, Any]:
        inherited: dict[Any, Any] = {}
        own: dict[Any, Any] = {}
        for name, item in sorted(node.value, key=lambda pair: pair[0].value != "<<"):
            if not isinstance(name, yaml.ScalarNode):
                raise self._error(name, "a key must be a word. Within {braces}, put an interpolation in quotes.")
            # As in Hydra, {0: cat} is keyed by a number. Any other key is text, `on` and `no` too.
            word = int(name.value) if depth and not name.style and _NUMBERED.fullmatch(name.value) else name.value
            if word in own:
                raise self._error(name, f"'{join_key(key, name.value)}' is set twice. Keep one.")
            if name.value != "<<":
                own[word] = self.value(item, join_key(key, name.value), depth + 1, name)
                continue
            for part in reversed(item.value) if isinstance(item, yaml.SequenceNode) else [item]:
                if not isinstance(part, yaml.MappingNode):
                    raise self._error(name, "<< takes a section of keys, or a list of them.")
                inherited |= self.value(part, key, depth + 1)
        return inherited | own

    def _place(self, node: yaml.Node) -> str:
        return f"{self._path}, line {node.start_mark.line + 1}"

    def _error(self, node: yaml.Node, problem: str) -> InputError:
        return InputError(f"{self._place(node)}: {problem}")


class _Representer(yaml.representer.SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def text(self, text: str) -> yaml.Node:
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if _plain(text) == text else "'")

    def spelt(self, number: Spelt) -> yaml.Node:
        return self.represent_scalar("tag:yaml.org,2002:float", number.text)

    def items(self, items: list[Any]) -> yaml.Node:
        flat = not any(isinstance(item, dict | list) for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=flat)


_Representer.add_representer(str, _Representer.text)
_Representer.add_representer(Spelt, _Representer.spelt)
_Representer.add_representer(list, _Representer.items)
