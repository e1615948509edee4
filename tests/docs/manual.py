"""Reads the manual's pages: their code blocks, their commands and their tables."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in (*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")))}
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


def blocks(page, *languages):
    return [text for language, text in _BLOCK.findall(PAGES[page].read_text()) if language in languages]


def prose(page):
    return _BLOCK.sub("", PAGES[page].read_text())


def spans(text):
    return re.findall(r"`([^`]+)`", text)


def shown_files(page):
    """The blocks that begin with their file's name."""
    named = ((re.match(r"# (\w+\.\w+)\n", text), text) for text in blocks(page, "python", "yaml"))
    return {name[1]: text for name, text in named if name}


def shell_lines(page):
    """The lines that call mlrun, also through a launcher."""
    lines = [line for text in blocks(page, "sh", "bash", "shell") for line in text.replace("\\\n", " ").splitlines()]
    lines += [line[2:] for text in blocks(page, "console") for line in text.splitlines() if line.startswith("$ ")]
    return [line for line in lines if "mlrun" in shlex.split(line, comments=True)]


def arguments_of(line):
    words = shlex.split(line, comments=True)
    words = words[words.index("mlrun") + 1 :]
    return words[: min((place for place, word in enumerate(words) if word in (">", "|", "&&")), default=None)]


def sections(page):
    """The text under each heading."""
    parts = re.split(r"^#+ (.*)\n", prose(page), flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))


def tables(text):
    """Each as a list of rows, with a row's cells by their headings."""
    for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        header, _, *rows = (
            [cell.strip() for cell in re.split(r"(?<!\\)\|", line)[1:-1]] for line in table.splitlines()
        )
        yield [dict(zip(header, row, strict=True)) for row in rows]
