"""Finding a folder's files in an order that is the same on every machine, and naming a few things in a message."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

from mlrun.data.decoding import reading

_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir"}


def natural(name: str) -> tuple[list[str | tuple[int, str]], str]:
    """A sort key that puts x2 before x10, whatever the letter case, and however the accents are stored."""
    name = unicodedata.normalize("NFC", name)
    parts = re.split(r"0*([0-9]+)", name.casefold())
    return [(len(part), part) if index % 2 else part for index, part in enumerate(parts)], name


def entries(folder: Path) -> list[os.DirEntry[str]]:
    """A folder's entries, without hidden files and those that operating systems leave."""
    with reading(folder), os.scandir(folder) as found:
        wanted = [entry for entry in found if entry.name[0] != "." and entry.name.lower() not in _LITTER]
    return sorted(wanted, key=lambda entry: natural(entry.name))


def files_below(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    real = folder.resolve()
    if real in above:  # a link leads back up
        return
    for entry in entries(folder):
        if entry.is_dir():
            yield from files_below(Path(entry.path), (*above, real))
        else:
            yield Path(entry.path)


def shown(value: object) -> str:
    """A value for a message: quoted, short, and with control characters spelt out."""
    text = str(value)
    return repr(text if len(text) <= 60 else text[:57] + "...")


def some(items: Iterable[object], most: int = 8) -> str:
    texts = [text if text.isprintable() and len(text) <= 200 else shown(text) for text in map(str, items)]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")
