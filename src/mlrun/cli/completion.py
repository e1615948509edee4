"""What the shell offers at a Tab: run ids, experiments and the options of each group."""

import contextlib
import os
from pathlib import Path

import typer


def run_names(ctx: typer.Context, incomplete: str) -> list[str]:
    runs_dir, (sweep, slash, _) = Path(ctx.params.get("runs_dir") or "runs"), incomplete.rpartition("/")
    names = [] if slash else ["latest"]
    for place in [runs_dir / sweep, Path(sweep)] if slash else [runs_dir]:
        with contextlib.suppress(OSError):
            names += [sweep + slash + each.parent.name for each in sorted(place.glob("[!.]*/run.json"))]
    return [name for name in dict.fromkeys(names) if name.startswith(incomplete) and name.isprintable()]


def split_bash_words() -> None:
    """Bash makes a word of each `=`, and with the cursor just after one it asks to complete the `=` itself."""
    words, place = _bash_words()
    if words[place : place + 1] == ["="]:
        os.environ.update(COMP_WORDS="\n".join(words[: place + 1]), COMP_CWORD=str(place + 1))


def _bash_words() -> tuple[list[str], int]:
    if os.environ.get("_MLRUN_COMPLETE") != "complete_bash":
        return [], 0
    return os.environ.get("COMP_WORDS", "").split("\n"), int(os.environ.get("COMP_CWORD", 0))


def settings(incomplete: str) -> list[str]:
    words, place = _bash_words()
    if place > 1 and words[place - 1 : place] == ["="]:
        return [each.partition("=")[2] for each in _settings(f"{words[place - 2]}={incomplete}")]
    return _settings(incomplete)


def _settings(incomplete: str) -> list[str]:
    from mlrun.config.search import GROUPS, SearchPath

    key, equals, start = incomplete.partition("=")
    if not equals:
        return [f"{name}=" for name in ("conf", *GROUPS) if name.startswith(key)]
    values = SearchPath().options("experiment" if key == "conf" else key) if key in ("conf", *GROUPS) else []
    if key == "conf":
        folder = os.path.dirname(start)
        with contextlib.suppress(OSError):
            files = sorted(name for name in os.listdir(folder or ".") if name.endswith((".yaml", ".yml")))
            values += [os.path.join(folder, name) for name in files]
    return [f"{key}={value}" for value in values if value.startswith(start) and value.isprintable()]
