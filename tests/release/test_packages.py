"""What the sdist and the wheel hold, and that they declare all that the code imports."""

import ast
import re
import sys
import tarfile
import tomllib
import zipfile
from importlib.metadata import packages_distributions

from release.building import ROOT, build, copy_project, project_files

JUNK = ("notes.txt", "runs/r1/run.json", "examples/portable/runs/r1/run.json", "conf/.DS_Store", "conf/config.yaml~")
JUNK += ("src/mlrun/__pycache__/files.pyc", "src/mlrun/files.py.orig", ".venv/pyvenv.cfg", "tests/.hypothesis/x")


def test_the_packages_hold_the_project_and_no_junk(tmp_path):
    source = copy_project(tmp_path / "source")
    for name in JUNK:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).touch()
    sdist, wheel = build(source, tmp_path / "dist")
    files = set(project_files())
    with tarfile.open(sdist) as archive:
        held = {name.partition("/")[2] for name in archive.getnames()}
    assert held == {"PKG-INFO"} | {name for name in files if not name.startswith((".ci/", "runs/"))}
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if ".dist-info/" not in name}
    code = {name.removeprefix("src/") for name in files if name.startswith("src/")}
    assert held == code | {f"mlrun/{name}" for name in files if name.startswith("conf/")}


def test_every_import_is_declared():
    def plain(name):
        return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-")

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [each for name, listed in project["optional-dependencies"].items() if name != "dev" for each in listed]
    declared = set(map(plain, [*project["dependencies"], *extras]))
    imported = set()
    for path in (ROOT / "src").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {each.name.partition(".")[0] for each in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    providers = packages_distributions()
    outside = imported - {"mlrun", "popxl", *sys.stdlib_module_names}  # popxl comes with the Poplar SDK
    assert {name for name in outside if declared.isdisjoint(map(plain, providers.get(name, [name])))} == set()
