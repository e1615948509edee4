"""Builds the manual as a site with search, in build/docs/site: `make docs`. It fails on a broken link.

The pages are written to be read in the repository, so they are first copied in the same layout. A link to an example or
a source file leads to a page that shows it.
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

ROOT = Path(__file__).resolve().parents[1]
BUILD = ROOT / "build" / "docs"
PAGES = BUILD / "pages"
_LINK = re.compile(r"(?<=\]\()[^)#:]+(?=[)#])")
_LANGUAGES = {".py": "python", ".yaml": "yaml", ".toml": "toml"}


def menu() -> list[dict]:
    """The rows of the README's table of pages."""
    rows = re.findall(r"^\| (\w+) \| (\[.*) \|$", (ROOT / "README.md").read_text(), re.MULTILINE)
    parts = [
        {part: [{title: path} for title, path in re.findall(r"\[(.*?)\]\((.*?)\)", links)]} for part, links in rows
    ]
    return [{"Home": "README.md"}, *parts]


def listing(path: Path) -> str:
    """A page that shows a file, or the code in a folder."""
    files = [each for each in sorted(path.iterdir()) if each.suffix in _LANGUAGES] if path.is_dir() else [path]
    blocks = (f"## {each.name}\n\n````{_LANGUAGES.get(each.suffix, 'text')}\n{each.read_text()}````" for each in files)
    return "\n\n".join(["---\nsearch: {exclude: true}\n---", f"# {path.relative_to(ROOT)}", *blocks])


def copy(path: Path) -> str:
    """Copies a file or a folder, with all that it links to. Returns the suffix that its name has gained."""
    suffix = "" if path.suffix in (".md", ".png", ".svg") else ".md"
    target = PAGES / f"{path.relative_to(ROOT)}{suffix}"
    if target.exists():
        return suffix
    target.parent.mkdir(parents=True, exist_ok=True)
    if suffix:
        target.write_text(listing(path))
        return suffix
    shutil.copy(path, target)  # before its links are followed, since they may lead back to it
    if path.suffix == ".md":
        target.write_text(_LINK.sub(lambda link: link[0] + copy((path.parent / link[0]).resolve()), path.read_text()))
    return suffix


def build() -> int:
    shutil.rmtree(BUILD, ignore_errors=True)
    copy(ROOT / "README.md")
    settings = {
        "site_name": "mlrun",
        "docs_dir": PAGES.name,
        "nav": menu(),
        "theme": {"font": False, "features": ["content.code.copy", "navigation.sections", "search.highlight"]},
        "markdown_extensions": ["tables", "pymdownx.highlight", "pymdownx.superfences", {"toc": {"permalink": True}}],
    }
    (BUILD / "mkdocs.yml").write_text(yaml.safe_dump(settings))
    return subprocess.run([sys.executable, "-m", "zensical", "build", "--strict"], cwd=BUILD).returncode


if __name__ == "__main__":
    sys.exit(build())
