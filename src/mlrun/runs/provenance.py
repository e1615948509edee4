"""Where a run came from: versions and the git commit. The environment is never recorded, since it holds secrets."""

import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

import mlrun

_LIBRARIES = ("numpy", "torch", "pytorch_lightning", "lightning")


def versions() -> dict[str, str]:
    """Of what can change a run's numbers."""
    loaded = {name: str(sys.modules[name].__version__) for name in _LIBRARIES if name in sys.modules}
    return {"mlrun": mlrun.__version__, "python": platform.python_version(), **loaded}


def git_state(folder: Path) -> dict[str, Any] | None:
    real = folder.resolve()
    if "GIT_DIR" not in os.environ and not any(os.path.exists(each / ".git") for each in (real, *real.parents)):
        return None
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        status = subprocess.run(command, cwd=folder, capture_output=True, timeout=5, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    lines = status.stdout.decode(errors="replace").splitlines()
    commit = next((line.split()[-1] for line in lines if line.startswith("# branch.oid")), "(initial)")
    return None if commit == "(initial)" else {"commit": commit, "dirty": any(line[:1] != "#" for line in lines)}
