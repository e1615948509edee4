"""Files that a command writes for the user, and the text in them."""

import contextlib
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

from mlrun.errors import InputError
from mlrun.files import replacing

# A spreadsheet runs text that starts like this, unless it is a plain number. Python and RE2 read both alike.
FORMULA = r"^(\s*[=+\-@]|[\t\r])"
NUMBER = r"^\s*[+\-]?[0-9.,]+([eE][+\-]?[0-9]+)?%?\s*$"


def score_text(value: float) -> str:
    """Four figures, but a price is not put in powers of ten."""
    return f"{value:,.0f}" if 9999.5 <= abs(value) < 9_999_999.5 else f"{value:.4g}"


def spreadsheet_text(text: str) -> str:
    return f"'{text}" if re.match(FORMULA, text) and not re.match(NUMBER, text) else text


def format_of(out: Path, formats: Iterable[str]) -> str:
    """The extension, which must be one of `formats`."""
    *others, last = formats = list(formats)
    if out.suffix.lower() not in formats:
        listed = f"{', '.join(others)} or {last}" if others else last
        raise InputError(f"--out: {out} must end in {listed}.")
    return out.suffix.lower()


@contextlib.contextmanager
def writing(out: Path) -> Iterator[IO[bytes]]:
    """`out` appears whole or not at all. `require_safe_output` comes first, before the work."""
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with replacing(out) as file:
            yield file
    except OSError as error:
        raise InputError(f"Cannot write {out}: {error.strerror or error}. Choose another --out.") from error
