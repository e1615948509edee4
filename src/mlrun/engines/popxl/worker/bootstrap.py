"""The worker's main script: `python bootstrap.py SOCKET_FD DEVICE`. Only this file knows of the simulator."""

import importlib.util
import os
import signal
import socket
import sys
from pathlib import Path


def _import_mlrun() -> None:
    """By location, since its parent folder may be the host's site-packages, with a NumPy that the SDK cannot use."""
    here = Path(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != here.resolve().parent]
    spec = importlib.util.spec_from_file_location("mlrun", here.parents[3] / "__init__.py")
    assert spec and spec.loader
    sys.modules["mlrun"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["mlrun"])


def main(descriptor: str, device: str) -> None:
    # A cluster signals every process of a job, and the host needs this one alive to save a checkpoint.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    channel = socket.socket(fileno=int(descriptor))
    channel.set_inheritable(False)  # or a compiler started by popxl would hide this process's death from the host
    _import_mlrun()
    counters = None
    if device == "sim":
        from mlrun.popxl_simulator import install

        counters, device = install(), "ipu_model"
    from mlrun.engines.popxl.worker.serve import serve

    serve(channel, device, counters)


if __name__ == "__main__":
    main(*sys.argv[1:])
