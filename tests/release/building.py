"""Building the packages from a copy of the project."""

import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def project_files():
    """Those that git has or would add."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git clone")
    listed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.split("\0")
    return [name for name in listed if (ROOT / name).is_file()]


def copy_project(folder):
    for name in project_files():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    return folder


def build(source, out):
    """The sdist, and the wheel as built from that."""
    pytest.importorskip("hatchling")

    def make(kind, folder):
        command = [sys.executable, "-m", "hatchling", "build", "--target", kind, "--directory", out]
        subprocess.run(command, cwd=folder, check=True)

    make("sdist", source)
    (sdist,) = out.glob("*.tar.gz")
    shutil.unpack_archive(sdist, out, **{"filter": "data"} if hasattr(tarfile, "data_filter") else {})
    make("wheel", out / sdist.name.removesuffix(".tar.gz"))
    (wheel,) = out.glob("*.whl")
    return sdist, wheel
