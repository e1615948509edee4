"""Where torchrun or srun has placed this process. This module imports without torch."""

import ipaddress
import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass

from mlrun.errors import InputError


@dataclass(frozen=True)
class Place:
    rank: int
    size: int
    local_rank: int
    address: str = "127.0.0.1"  # of rank 0
    port: int = 0
    launcher: str = ""

    @property
    def on_loopback(self) -> bool:
        return _is_loopback(self.address)


def launched_place(environment: Mapping[str, str] = os.environ) -> Place | None:
    """None unless a launcher has started several processes."""
    try:
        place = _under_torchrun(environment) or _under_srun(environment)
    except (KeyError, ValueError) as error:
        raise InputError(
            f"The launcher's environment is incomplete ({error}). Each rank needs RANK, WORLD_SIZE, MASTER_ADDR and "
            "MASTER_PORT, or to be started by srun."
        ) from error
    return place if place and place.size > 1 else None


def _under_torchrun(environment: Mapping[str, str]) -> Place | None:
    if "RANK" not in environment or environment.get("WORLD_SIZE", "1") == "1":
        return None
    rank, size, port = (int(environment[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
    address = environment["MASTER_ADDR"].replace("localhost", "127.0.0.1")
    return Place(rank, size, int(environment.get("LOCAL_RANK", 0)), address, port, "torchrun")


def _under_srun(environment: Mapping[str, str]) -> Place | None:
    # A batch script has SLURM_PROCID and SLURM_NTASKS too, though it is one process.
    tasks = environment.get("SLURM_STEP_NUM_TASKS", "1")
    if "SLURM_PROCID" not in environment or tasks == "1":
        return None
    one_machine = environment.get("SLURM_STEP_NUM_NODES") == "1"
    one_machine |= _is_loopback(environment.get("SLURM_LAUNCH_NODE_IPADDR", ""))
    address = environment.get("MASTER_ADDR") or (
        "127.0.0.1" if one_machine else _first_host(environment["SLURM_STEP_NODELIST"])
    )
    step = " ".join(environment.get(f"SLURM_{name}", "") for name in ("JOB_ID", "STEP_ID", "SRUN_COMM_PORT"))
    port = int(environment.get("MASTER_PORT") or 15000 + zlib.crc32(step.encode()) % 15000)
    rank, local_rank = int(environment["SLURM_PROCID"]), int(environment.get("SLURM_LOCALID", 0))
    return Place(rank, int(tasks), local_rank, address.replace("localhost", "127.0.0.1"), port, "srun")


def _first_host(nodes: str) -> str:
    """Of a list such as gpu[03-05,9],cpu1."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return False
