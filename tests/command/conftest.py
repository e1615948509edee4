import json
import sys

import pytest
from typer.testing import CliRunner

from mlrun.cli.app import app

# It saves after each epoch. With a file named hold, it waits in its third epoch.
TRAIN = """
import argparse, os, pathlib, time
parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--pause", type=float, default=0)
parser.add_argument("--out", type=pathlib.Path)
parser.add_argument("--resume", action="store_true")
args = parser.parse_args()
first = int((args.out / "saved").read_text()) + 1 if args.resume else 1
for epoch in range(first, args.epochs + 1):
    print(f"epoch {epoch} loss: {1 / epoch} val_loss: {abs(args.lr - 0.1) + 1 / epoch + args.seed / 100}")
    while epoch == 3 and os.path.exists("hold"):
        time.sleep(0.02)
    if args.out:
        (args.out / "saved").write_text(str(epoch))
        with (args.out / "epochs").open("a") as file:
            file.write(f"{epoch} ")
    time.sleep(args.pause)
"""


@pytest.fixture
def train_py(project):
    """Writes train.py, and returns the words that run it."""
    (project / "train.py").write_text(TRAIN)
    return [sys.executable, "-S", "train.py"]


@pytest.fixture
def script(project):
    """Writes a script, and returns the words that run it."""

    def write(text, name="script.py"):
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).write_text(text)
        return [sys.executable, name]

    return write


@pytest.fixture
def ask(project):
    """Runs the command in this process, with --json before any script's words."""

    def asked(verb, *arguments, status=0):
        result = CliRunner().invoke(app, [verb, "--json", *map(str, arguments)], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout)

    return asked
