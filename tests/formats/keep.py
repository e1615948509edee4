"""Keeps a run or a sweep as a fixture: `python tests/formats/keep.py FOLDER [UNBROKEN]`, from the project's folder.

An interrupted sweep needs UNBROKEN, the same sweep run to its end. A test can then resume it and compare.
Nothing is changed but the machine's paths and name, which no checkpoint holds.
"""

import json
import shutil
import socket
import sys
from pathlib import Path

from mlrun.runs.record import FORMAT
from mlrun.runs.run import list_runs

HOME = Path(__file__).resolve().parent / str(FORMAT)


def keep(folder, unbroken=None):
    kept = shutil.copytree(folder, HOME / "runs" / folder.name, ignore=shutil.ignore_patterns(".lock"))
    neutral = {
        Path.cwd(): "/example/project",
        HOME.parents[2]: "/example/mlrun",
        f'"{socket.gethostname()}"': '"example"',
    }
    for path in [*kept.rglob("*.json"), *kept.rglob("*.yaml")]:
        text = path.read_text()
        for ours, theirs in neutral.items():
            text = text.replace(str(ours), theirs)
        path.write_text(text)
    if unbroken:
        endings = {trial.id: trial.metrics for trial in list_runs(unbroken)[0]}
        (HOME / "unbroken").mkdir(exist_ok=True)
        (HOME / "unbroken" / f"{folder.name}.json").write_text(json.dumps(endings, indent=2) + "\n")


if __name__ == "__main__":
    keep(*map(Path, sys.argv[1:]))
