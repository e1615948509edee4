"""Installing into fresh environments, from the package index. `make test-install` runs these.

MLRUN_TEST_PYTHONS lists further interpreters to try, separated by colons. Under root, a user's steps are taken as
`nobody`, with the system's Python if that user cannot read this one.
"""

import json
import os
import pwd
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

import pytest

from release.building import ROOT, build, copy_project

pytestmark = pytest.mark.long

PYTHONS = [each for each in os.environ.get("MLRUN_TEST_PYTHONS", "").split(os.pathsep) if each]
FOR_CONTRIBUTORS = ("dev", "bench", "docs")
TEST_TOOLS = "pytest pytest-asyncio pytest-xdist hypothesis hatchling openpyxl pandas psutil scikit-learn".split()  # noqa: SIM905
# Between them, these use each library of the base install and of the search extra.
WITHOUT_TORCH = """
    cli config formats/test_format_1.py graph engines/numpy autograd/test_backward.py autograd/test_tracing.py
    command/test_runs.py::test_each_metric_comes_from_its_best_source compiler/test_cache.py data/test_arrays.py
    data/test_table_columns.py data/test_table_files.py data/test_text.py inference/test_predict.py
    reporting/test_viewing.py runs/test_resume.py stochastic/test_bias.py sweep/test_plans.py sweep/test_local.py
    training/test_loop.py
""".split()  # noqa: SIM905
WITH_EXTRAS = """
    autograd/test_primitives.py data/test_images.py inference/test_eval.py inference/test_export.py
    inference/test_pretrained.py loaders/test_loaders.py::test_a_loaders_own_state_is_used_only_if_it_is_whole
    project/test_starting.py runs/test_trackers.py sweep/test_slurm.py::test_an_array_of_eight_gives_what_train_gives
    formats/test_corrected.py formats/test_format_2.py engines/torch/test_lightning_stock.py
    engines/torch/test_lightning_tier.py
""".split()  # noqa: SIM905


class User:
    """Someone who is not root, with a home of their own and none of this environment's packages."""

    def __init__(self, home):
        self.home = home
        account = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
        self._identity = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []} if account else {}
        inherited = {name: text for name, text in os.environ.items() if not name.startswith(("PYTHON", "XDG_"))}
        self._environment = inherited | {"HOME": str(home), "PATH": os.defpath}
        self.take(home)

    def take(self, folder):
        for path in (folder, *folder.rglob("*")) if self._identity else ():
            os.lchown(path, self._identity["user"], self._identity["group"])
        return folder

    def run(self, *command, cwd=None):
        options = {"cwd": cwd or self.home, "env": self._environment, **self._identity}
        done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
        assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-3000:]
        return done.stdout

    def install(self, python, *requirements):
        """Into a new environment, whose bin folder is returned."""
        self.run(python, "-m", "venv", "venv")
        self.add(*requirements)
        return self.home / "venv/bin"

    def add(self, *requirements):
        """Python compiles what a test imports, which is a small part of what pip would."""
        self.run(self.home / "venv/bin/pip", "install", "--quiet", "--no-cache-dir", "--no-compile", *requirements)

    def own_python(self):
        try:
            self.run(sys.executable, "-c", "")
        except PermissionError:
            return shutil.which("python3", path=os.defpath)
        return sys.executable


@pytest.fixture
def user():
    with tempfile.TemporaryDirectory() as home:
        yield User(Path(home))


@pytest.fixture
def source(user):
    return user.take(copy_project(user.home / "source"))


def requirement(way, user, source):
    if way == "git":
        author = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], ["commit", "--message=all"]):
            user.run("git", *author, *command, cwd=source)
        return f"git+file://localhost{source}"  # with an extra, older pips want a host
    sdist, wheel = build(source, user.home / "dist")
    return wheel if way == "wheel" else sdist


def train_in_an_empty_folder(user, programs, *overrides):
    folder = user.take(Path(tempfile.mkdtemp(dir=user.home)))
    run = json.loads(user.run(programs / "mlrun", "train", *overrides, "--json", cwd=folder))
    assert (run["status"], Path(run["dir"]).parent) == ("completed", folder / "runs")
    return run


@pytest.mark.parametrize("way", ["wheel", "sdist", "git"])
def test_a_base_install_trains_and_the_torch_extra_adds_each_tier(user, source, way):
    location = requirement(way, user, source)
    programs = user.install(user.own_python(), location)
    hidden = source.rename(user.home / "hidden")  # so that nothing installed can lean on it
    run = train_in_an_empty_folder(user, programs, "conf=digits_mlp")
    assert run["metrics"]["val/accuracy"] > 0.95
    user.run(programs / "mlrun", "report", "latest", cwd=Path(run["dir"]).parents[1])
    assert "train" in user.run(programs / "mlrun", "--help")

    hidden.rename(source)
    wanted = f"mlrun-engines[torch] @ {location if way == 'git' else location.as_uri()}"
    user.add("--constraint", source / "constraints.txt", wanted)
    run = train_in_an_empty_folder(user, programs, "conf=digits_mlp", "engine=torch")
    assert run["engine"] == "torch" and run["metrics"]["val/accuracy"] > 0.95
    for example in ("torch_autoencoder", "lightning_project"):
        train_in_an_empty_folder(user, programs, f"conf={source}/examples/{example}/config.yaml", "trainer.epochs=1")


def run_tests(user, programs, source, tests, *options):
    command = [programs / "pytest", "--quiet", "--tb=short", "-n", "2", "--dist", "worksteal", *options]
    user.run(*command, *(f"tests/{each}" for each in tests), cwd=source)


@pytest.mark.parametrize("python", PYTHONS)
def test_another_python(user, source, python):
    programs = user.install(python, f"{source}[search]", *TEST_TOOLS)
    assert train_in_an_empty_folder(user, programs, "conf=digits_mlp")["metrics"]["val/accuracy"] > 0.95
    run_tests(user, programs, source, WITHOUT_TORCH, "-k", "not torch and not ranks")


def test_the_lowest_declared_versions(user, source):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = {name: listed for name, listed in project["optional-dependencies"].items() if name not in FOR_CONTRIBUTORS}
    declared = [*project["dependencies"], *(each for listed in extras.values() for each in listed)]
    lowest = ["==".join(bound) for each in declared for bound in re.findall(r"([\w-]+)>=([\d.]+)", each)]
    # A project that imports `lightning` needs it in the version of pytorch-lightning.
    lowest += [each.removeprefix("pytorch-") for each in lowest if each.startswith("pytorch-lightning")]
    wanted = [f"{source}[{','.join(extras)}]", *lowest, *TEST_TOOLS]
    programs = user.install(user.own_python(), "--constraint", source / "constraints.txt", *wanted)
    run_tests(user, programs, source, [*WITHOUT_TORCH, *WITH_EXTRAS])
