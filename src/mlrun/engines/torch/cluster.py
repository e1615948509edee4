"""The rank and the address that torchrun or srun gives a process. This module imports without torch."""

import ipaddress
import os
import re
import socket
import sys
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from mlrun.errors import InputError

LOOPBACK = "127.0.0.1"
_ROUTES = Path("/proc/net/route")


@dataclass(frozen=True)
class ClusterEnvironment:
    rank: int
    world_size: int
    local_rank: int
    single_node: bool = True
    master_addr: str = LOOPBACK
    master_port: int = 0
    launcher: str = ""

    def network_interface(self) -> str | None:
        """The one that gloo must be told to use, or None where it finds the right one itself."""
        if self.single_node:
            return "lo0" if sys.platform == "darwin" else "lo"
        # Gloo gives other nodes the address of this node's name, which Debian and Ubuntu resolve to 127.0.1.1.
        try:
            if _is_loopback(socket.gethostbyname(socket.gethostname())):
                routes = [line.split() for line in _ROUTES.read_text().splitlines()[1:]]
                return min(routes, key=lambda route: route[1] != "00000000")[0]  # the default route, or the first
        except (OSError, ValueError):
            pass
        return None


def detect_cluster(environment: Mapping[str, str] = os.environ) -> ClusterEnvironment | None:
    """None unless a launcher has started several processes."""
    try:
        return _under_torchrun(environment) or _under_srun(environment)
    except (KeyError, ValueError) as error:
        raise InputError(
            f"The launcher's environment is incomplete ({error}). Each rank needs RANK, WORLD_SIZE, MASTER_ADDR and "
            "MASTER_PORT, or to be started by srun."
        ) from error


def _under_torchrun(environment: Mapping[str, str]) -> ClusterEnvironment | None:
    if "RANK" not in environment or int(environment.get("WORLD_SIZE", 1)) < 2:
        return None
    rank, size, port = (int(environment[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
    address = _numeric_if_local(environment["MASTER_ADDR"])
    single_node = _is_loopback(address) or environment.get("LOCAL_WORLD_SIZE") == str(size)
    return ClusterEnvironment(rank, size, int(environment.get("LOCAL_RANK", 0)), single_node, address, port, "torchrun")


def _under_srun(environment: Mapping[str, str]) -> ClusterEnvironment | None:
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, though it is one process.
    if "SLURM_PROCID" not in environment or (size := int(environment.get("SLURM_STEP_NUM_TASKS", 1))) < 2:
        return None
    if environment.get("SLURM_STEP_NUM_NODES") == "1":
        address = LOOPBACK
    else:
        address = _numeric_if_local(environment.get("MASTER_ADDR") or _first_host(environment["SLURM_STEP_NODELIST"]))
    step = " ".join(environment.get(f"SLURM_{name}", "") for name in ("JOB_ID", "STEP_ID", "SRUN_COMM_PORT"))
    port = int(environment.get("MASTER_PORT") or 15000 + zlib.crc32(step.encode()) % 15000)
    rank, local_rank = int(environment["SLURM_PROCID"]), int(environment.get("SLURM_LOCALID", 0))
    return ClusterEnvironment(rank, size, local_rank, _is_loopback(address), address, port, "srun")


def _first_host(nodes: str) -> str:
    """The first host of a Slurm list such as gpu[03-05,9],cpu1."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _numeric_if_local(host: str) -> str:
    return LOOPBACK if host in ("localhost", "localhost.localdomain") else host


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False
