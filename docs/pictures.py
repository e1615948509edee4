"""Makes the manual's pictures from real runs: `python docs/pictures.py`. It needs the dev extra and Chromium."""

import os
import pty
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright
from rich.console import Console
from rich.text import Text

DOCS = Path(__file__).resolve().parent
COLUMNS = 84


def on_terminal(command: str, interrupt_at: str | None = None) -> Text:
    """The prompt and what the command leaves on the screen. Ctrl-C is pressed once `interrupt_at` shows."""
    reader, terminal = pty.openpty()
    environment = {**os.environ, "TERM": "xterm-256color", "COLUMNS": str(COLUMNS)}
    arguments = [sys.executable, "-m", *shlex.split(command)]
    process = subprocess.Popen(arguments, stdout=terminal, stderr=terminal, env=environment)
    os.close(terminal)
    written = b""
    try:
        while chunk := os.read(reader, 4096):
            written += chunk
            if interrupt_at and interrupt_at.encode() in written:
                process.send_signal(signal.SIGINT)
                interrupt_at = None
    except OSError:  # the command has ended
        os.close(reader)
    if process.wait() not in (0, 130):
        sys.exit(written.decode())
    return Text.assemble(("$ ", "green"), (command, "bold"), "\n", Text.from_ansi(left_on_screen(written.decode())))


def left_on_screen(written: str) -> str:
    """Without the live bar, which is erased where it stands, or from the line below."""
    written = re.sub(r"\x1b\[\?25[hl]", "", written).replace("\r\n\r\x1b[1A", "")
    return "\n".join(line.rpartition("\x1b[2K")[2] for line in written.rstrip().split("\r\n"))


def draw_run() -> None:
    console = Console(record=True, width=COLUMNS)
    console.print(on_terminal("mlrun train conf=digits_cnn trainer.epochs=6", interrupt_at="3/6"))
    console.print(on_terminal("mlrun resume latest"))
    picture = console.export_svg(title="mlrun")
    (DOCS / "run.svg").write_text(re.sub(r"@font-face \{.*?\}", "", picture, flags=re.DOTALL))  # it fetches nothing


def draw_report() -> None:
    on_terminal("mlrun sweep conf=digits_mlp optimizer.lr=3e-4,3e-3,3e-2 model.hidden=[16],[128] run_id=digits")
    on_terminal("mlrun report digits")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1200, "height": 1480})
        page.goto(Path("report.html").resolve().as_uri())
        page.wait_for_timeout(3000)
        page.screenshot(path=DOCS / "report.png")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        draw_run()
        draw_report()
