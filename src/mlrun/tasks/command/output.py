"""What a script prints: shown as it comes, and kept in output.log as the lines that a terminal would end up with."""

import codecs
import contextlib
import re
import sys
from collections import deque
from typing import IO

from mlrun.redaction import redact_secrets

NAME = "output.log"
KEPT_BYTES = 8 * 2**20  # of the start, and at least as many of the end
_GAP = b"\n[mlrun has left out the middle of this output]\n"
_LONGEST_LINE = 2**16
_LAST_LINES, _LAST_WIDTH = 6, 300
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][A-Z0-9]|[^\n])|[\x00\x07\x08]")
# tqdm's, which a print may follow on the same line, and Rich's, whose last column may wrap.
_BAR = re.compile(
    r"^.{0,200}?(?:\d%\|[^|\n]*\| *[\w./]+|\dit) \[[\d:]+[<,].{0,40}?(?:/s|s/\w+)[^\]\n]*\]"
    r"|^.{0,200}━.{0,80}•.*(?:\n {20}.*)*",
    re.MULTILINE,
)
_SCORE = re.compile(r"(?:=|: )-?\d+\.\d")


class Output:
    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._shown = file, 0
        self._is_terminal = sys.stderr.isatty()
        self._decoders = {stream: codecs.getincrementaldecoder("utf-8")("replace") for stream in (1, 2)}
        self._unfinished = {1: "", 2: ""}
        self._last: deque[str] = deque(maxlen=_LAST_LINES)
        self.has_scored_bars = False  # whether a progress bar has shown values, as in `loss=0.3`

    def mark_attempt(self, key: str) -> None:
        """Parts what follows from the output of earlier attempts."""
        if self._file.seek(0, 2):
            self._file.write(f"[mlrun starts {key} here]\n".encode())
            self._file.flush()

    def add(self, stream: int, chunk: bytes) -> str:
        """Returns the lines that the chunk completes, without progress bars. An empty chunk ends its stream."""
        text = self._decoders[stream].decode(chunk, final=not chunk)
        if self._is_terminal:
            _show(text)
        whole, newline, rest = (self._unfinished[stream] + text).rpartition("\n")
        rest = rest[max(0, rest.rfind("\r", 0, len(rest.rstrip("\r")))) :]  # the frames before the last are gone
        if rest and (not chunk or len(rest) > _LONGEST_LINE):
            whole, newline, rest = whole + newline + rest, "\n", ""
        self._unfinished[stream] = rest
        if not newline:
            return ""
        lines = redact_secrets(_as_displayed(whole))
        self._keep(lines + "\n")
        if any(sign in lines for sign in ("%|", "it [", "•")):
            self.has_scored_bars = self.has_scored_bars or any(map(_SCORE.search, _BAR.findall(lines)))
            lines = _BAR.sub("", lines)
        telling = (line.rstrip() for line in lines[-20 * _LAST_WIDTH :].split("\n") if line.strip(" \t^~"))
        self._last.extend(line[:_LAST_WIDTH] for line in telling)
        return lines

    def last_lines(self) -> list[str]:
        return list(self._last)

    def _keep(self, text: str) -> None:
        if not self._is_terminal and self._shown <= KEPT_BYTES:  # since what is shown goes to a log too
            self._shown += len(text)
            _show(text if self._shown <= KEPT_BYTES else f"[The rest of the output is only in {NAME}]\n")
        self._file.write(text.encode(errors="replace"))
        self._file.flush()
        if self._file.tell() > 4 * KEPT_BYTES:
            self._file.seek(-KEPT_BYTES, 2)
            end = self._file.read()
            self._file.truncate(KEPT_BYTES)
            self._file.write(_GAP + end)


def _as_displayed(text: str) -> str:
    """Without colours, and with only the last of the frames that have been drawn over one another."""
    text = _ESCAPES.sub("", text) if any(sign in text for sign in "\x1b\x00\x07\x08") else text
    if "\r" not in text:
        return text
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n"))


def _show(text: str) -> None:
    with contextlib.suppress(OSError):  # a reader that has gone must not end the run
        sys.stderr.write(text)
        sys.stderr.flush()
