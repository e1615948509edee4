"""Reads the manual's pages: their code blocks, their commands and their headings."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
_PATHS = (*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md")))
PAGES = {str(path.relative_to(ROOT)).removeprefix("docs/"): path for path in _PATHS}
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


def commands(page):
    """Each line that calls mlrun, also through a launcher, with the output that the page shows for it."""
    found = []
    for language, text in _BLOCK.findall(PAGES[page].read_text()):
        if language in ("sh", "bash", "shell"):
            found += [(line, []) for line in text.replace("\\\n", " ").splitlines()]
        elif language == "console":
            parts = (part.splitlines() for part in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:])
            found += [(line, output) for line, *output in parts]
    return [(line, output) for line, output in found if "mlrun" in shlex.split(line, comments=True)]


def arguments_of(line):
    words = shlex.split(line, comments=True)
    words = words[words.index("mlrun") + 1 :]
    return words[: min((place for place, word in enumerate(words) if word in (">", "|", "&&")), default=None)]


def sections(page):
    """The text under each heading."""
    parts = re.split(r"^#+ (.*)\n", prose(page), flags=re.MULTILINE)
    return dict(zip(parts[1::2], parts[2::2], strict=True))
