"""`mlrun doctor`: what this machine can run, and the fix for what it cannot."""

import importlib.metadata
import json
import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import mlrun
from mlrun.config.options import PLUGIN_GROUPS, entry_points, load_plugin
from mlrun.errors import InputError

_SECONDS = 120
_EXTRAS = {
    "search": ("search", ["optuna"]),
    "onnx export": ("onnx", ["onnx", "onnxruntime", "onnxscript"]),
    "aim": ("aim", ["aim"]),
    "wandb": ("wandb", ["wandb"]),
}
# In a process of its own, so that a broken installation is reported rather than met.
_TORCH = """
import json, torch, pytorch_lightning
gpus = [torch.cuda.get_device_properties(n) for n in range(torch.cuda.device_count())]
devices = [f"{gpu.name} ({gpu.total_memory / 2**30:.0f} GiB)" for gpu in gpus]
devices += ["Apple MPS"] if torch.mps.is_available() else []
print(json.dumps({"devices": devices, "cuda": torch.version.cuda, "sum": torch.ones(2).sum().item()}))
"""


class Finding(NamedTuple):
    name: str
    status: str  # ok; missing, for what is optional; or broken
    detail: str
    fix: str | None = None


def examine(runs_dir: Path) -> list[Finding]:
    with ThreadPoolExecutor() as pool:
        torch, slurm = pool.submit(_torch), pool.submit(_slurm)
        python = f"{mlrun.__version__} on Python {platform.python_version()}, {platform.system()} {platform.machine()}"
        extras = [_installed(name, extra, packages) for name, (extra, packages) in _EXTRAS.items()]
        engines = [_numpy(), *torch.result(), *_popxl()]
        return [
            Finding("mlrun", "ok", python),
            *engines,
            slurm.result(),
            *extras,
            *plugin_findings(),
            _folder(runs_dir),
        ]


def plugin_findings() -> list[Finding]:
    findings = []
    for group in PLUGIN_GROUPS:
        for entry in entry_points(group):
            try:
                load_plugin(group, entry)
                status, detail = "ok", f"from {entry.dist.name} {entry.dist.version}"
            except InputError as error:
                status, detail = "broken", str(error)
            findings.append(Finding(f"{group} {entry.name}", status, detail))
    return findings


def _installed(name: str, extra: str, packages: list[str]) -> Finding:
    versions = {}
    for package in packages:
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            return Finding(
                name, "missing", f"{package} is not installed", f"In mlrun's clone: pip install '.[{extra}]'"
            )
    return Finding(name, "ok", ", ".join(f"{package} {version}" for package, version in versions.items()))


def _numpy() -> Finding:
    import numpy
    import threadpoolctl

    pools = [pool for pool in threadpoolctl.threadpool_info() if pool["user_api"] == "blas"]
    blas = f", {pools[0]['internal_api']} on {pools[0]['num_threads']} of {os.cpu_count()} cores" if pools else ""
    return Finding("numpy engine", "ok", f"numpy {numpy.__version__}{blas}")


def _torch() -> list[Finding]:
    engine = _installed("torch engine", "torch", ["torch", "pytorch-lightning"])
    if engine.status != "ok":
        return [engine]
    worked, output = _output([sys.executable, "-P", "-c", _TORCH])
    if not worked:
        return [Finding(engine.name, "broken", output, "In mlrun's clone: pip install --force-reinstall '.[torch]'")]
    found = json.loads(output.splitlines()[-1])
    if found["devices"]:
        return [engine, Finding("gpu", "ok", ", ".join(found["devices"]))]
    if found["cuda"]:
        fix = "Check `nvidia-smi` and CUDA_VISIBLE_DEVICES."
        return [engine, Finding("gpu", "missing", f"torch has CUDA {found['cuda']}, but sees no GPU", fix)]
    return [
        engine,
        Finding("gpu", "missing", "this torch is for the CPU only", "For a GPU, install torch's CUDA build."),
    ]


def _popxl() -> list[Finding]:
    simulator = Finding("popxl engine", "ok", "simulated, with engine.device=sim")
    python = shutil.which("python3.8") or sys.executable
    worked, output = _output([python, "-c", "import sys; sys.path.pop(0); import popxl"])
    if not worked:
        fix = "For IPUs, set engine.sdk to a Poplar SDK and engine.python to a Python 3.8."
        return [simulator, Finding("poplar sdk", "missing", f"{Path(python).name} cannot import popxl", fix)]
    worked, output = _output(["gc-info", "--list-devices"])
    ipus = Finding(
        "ipu", "ok" if worked else "missing", output.partition("\n")[0], None if worked else "Try gc-monitor."
    )
    return [simulator, Finding("poplar sdk", "ok", f"{python} imports popxl"), ipus]


def _slurm() -> Finding:
    if not all(map(shutil.which, ("sbatch", "sinfo"))):
        return Finding("slurm", "missing", "sbatch is not on PATH", "Use launcher=slurm from a cluster's login node.")
    # Without a config, Slurm's own commands would go looking for a controller on the network.
    configs = [os.environ.get("SLURM_CONF", ""), "/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf"]
    configs += ["/etc/slurm-llnl/slurm.conf", str(Path(shutil.which("sbatch") or "").parent.parent / "etc/slurm.conf")]
    if not any(map(os.path.isfile, configs)):
        fix = "Try `sinfo`; if that fails, set SLURM_CONF or use a login node."
        return Finding("slurm", "missing", "sbatch is here, but no slurm.conf in the usual places", fix)
    worked, output = _output(["sinfo", "--noheader", "--format=%P"], seconds=10)
    if not worked:
        return Finding("slurm", "missing", output, "Check `sinfo`, or ask the cluster's administrator.")
    return Finding("slurm", "ok", f"{_output(['sinfo', '--version'])[1]}; partitions: {', '.join(output.split())}")


def _folder(runs_dir: Path) -> Finding:
    nearest = next(each for each in (runs_dir.absolute(), *runs_dir.absolute().parents) if os.path.exists(each))
    free = shutil.disk_usage(nearest).free
    if not nearest.is_dir() or not os.access(nearest, os.W_OK) or free < 2**24:
        return Finding("runs folder", "broken", f"cannot write to {nearest}", "Free some space, or set runs_dir.")
    return Finding("runs folder", "ok", f"{runs_dir}, with {free / 1e9:,.1f} GB free")


def _output(command: list[str], seconds: int = _SECONDS) -> tuple[bool, str]:
    """What it printed, or the last line of why it failed."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=seconds)
    except subprocess.TimeoutExpired:
        return False, f"{Path(command[0]).name} did not answer in {seconds} seconds"
    except OSError as error:
        return False, f"{command[0]}: {error.strerror}"
    cause = "".join(done.stderr.strip().splitlines()[-1:]) or f"exit status {done.returncode}"
    return (False, cause) if done.returncode else (True, done.stdout.strip())
