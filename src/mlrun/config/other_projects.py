"""Telling a config that belongs to a Hydra application, which runs as a command and not as mlrun's own."""

import contextlib
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from mlrun.config.search import find_config
from mlrun.errors import InputError

_MOST_SCRIPTS = 200
_HYDRA_KEYS = re.compile(r"^(hydra:|\s*-\s*(override )?/?hydra[:/])", re.MULTILINE)


@contextlib.contextmanager
def suggesting_a_command(verb: str, conf: str | None, overrides: Sequence[str]) -> Iterator[None]:
    """Adds the command to use to a refusal of a Hydra application's top file."""
    try:
        yield
    except InputError as error:
        if conf is None or "--" in overrides or not (script := _application_of(conf)):
            raise
        keys = [each.lstrip("+").partition("=")[0] for each in overrides]
        passed = [f"{key}={{{key}}}" for key in keys if not key.startswith(("launcher", "sweep.", "trainer.mo", "~"))]
        words = ["python", shlex.quote(script), *passed, "hydra.run.dir={run_dir}"]
        command = " ".join(["mlrun", verb, *map(shlex.quote, overrides), "--", *words])
        raise InputError(
            f"{error}\n{conf} looks like a Hydra application's. To run that unchanged:\n  {command}"
        ) from error


def _application_of(conf: str) -> str | None:
    try:
        path = find_config(conf).absolute()
        scripts = [each for folder in path.parents[:2] for glob in ("*.py", "*/*.py") for each in folder.glob(glob)]
        names_it = re.compile(rf"""hydra\.main\([^)]*config_name\s*=\s*['"]{re.escape(path.stem)}(\.ya?ml)?['"]""")
        for script in filter(os.path.isfile, scripts[:_MOST_SCRIPTS]):
            if names_it.search(script.read_text(errors="replace")):
                return os.path.relpath(script)
        return "SCRIPT.py" if _HYDRA_KEYS.search(Path(path).read_text(errors="replace")) else None
    except (InputError, OSError):
        return None
