"""What a launcher records about a run that no process holds: that it is queued, was pruned, or died of some cause."""

import socket
import time
from pathlib import Path
from typing import Any

from mlrun.files import is_file, write_json
from mlrun.runs.run import FORMAT, Run, has_record, pending_path, read_run


def unstarted(folder: Path, status: str = "queued", error: str | None = None) -> Run:
    now = time.time()
    record: dict[str, Any] = {"format": FORMAT, "status": status, "engine": "", "simulated": False, "step": 0}
    record |= {"metrics": {}, "best": None, "created": now, "heartbeat": now, "host": socket.gethostname()}
    return Run(folder, status, record | {"error": error})


def read_or_unstarted(folder: Path) -> Run:
    return read_run(folder) if has_record(folder) else unstarted(folder)


def mark(folder: Path, status: str, error: str | None = None, **facts: Any) -> Run:
    """A live run is left as it is. One without a folder gets a pending record, since only its start may make that."""
    run = read_or_unstarted(folder)
    if run.status == "running":
        return run
    path = folder / "run.json" if is_file(folder / "run.json") else pending_path(folder)
    path.parent.mkdir(parents=True, exist_ok=True)
    record = {**run._record, "status": status, "error": error, **facts}
    write_json(path, record)
    return Run(run.dir, status, record)
