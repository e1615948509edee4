"""A real Slurm of one node, with private folders and every listener on loopback.

`python tests/sweep/slurm_cluster.py` keeps one up until Ctrl-C, and prints how to use it.
It needs Debian's slurmctld, slurmd, slurm-client and munge.
"""

import contextlib
import getpass
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

PROGRAMS = ("munged", "mungekey", "slurmctld", "slurmd", "sbatch", "srun", "squeue", "scontrol", "scancel", "sinfo")
ARRAY_LIMIT = 8

_CONFIGURATION = """\
ClusterName=mlrun-test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser={user}
SlurmdUser={user}
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthType=auth/munge
# A requeued job may not start before its credential has expired.
AuthInfo=socket={home}/munge.socket,cred_expire=10
StateSaveLocation={home}/state
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg={true}
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=20
MessageTimeout=60
MaxArraySize={limit}
SchedulerParameters=sched_interval=1,batch_sched_delay=0
# A job in `urgent` pre-empts those in the other two, which are requeued: at once, or after a warning.
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=localhost NodeAddr=127.0.0.1 CPUs=4 RealMemory=8000
PartitionName=main Nodes=localhost Default=YES State=UP PriorityTier=1
PartitionName=graceful Nodes=localhost State=UP PriorityTier=1 GraceTime=30
PartitionName=urgent Nodes=localhost State=UP PriorityTier=2 PreemptMode=OFF
"""


def find(program):
    return shutil.which(program, path=os.pathsep.join([os.environ["PATH"], "/usr/sbin"]))


def missing():
    return [program for program in PROGRAMS if not find(program)]


@contextlib.contextmanager
def cluster():
    """Yields the path to set SLURM_CONF to."""
    with contextlib.ExitStack() as stack:
        # Under /tmp, since a socket's path must be short.
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp")))
        home.chmod(0o755)
        (home / "state").mkdir()
        (home / "spool").mkdir()
        conf = home / "slurm.conf"
        values = {"user": getpass.getuser(), "ports": _free_ports(2), "true": find("true"), "limit": ARRAY_LIMIT}
        conf.write_text(_CONFIGURATION.format(home=home, **values))
        environment = {**os.environ, "SLURM_CONF": str(conf)}

        def ask(*command):
            return subprocess.run(command, env=environment, capture_output=True, text=True).stdout.strip()

        def start(program, *arguments):
            with (home / f"{program}.out").open("w") as log:
                daemon = subprocess.Popen(
                    [find(program), *arguments], env=environment, stdout=log, stderr=log, start_new_session=True
                )
            stack.callback(_stop, daemon)

        def drain():
            ask("scancel", "--signal=KILL", "--me")
            ask("scancel", "--me")
            _wait(lambda: not ask("squeue", "--noheader"), home)

        subprocess.run([find("mungekey"), "--create", f"--keyfile={home}/munge.key"], check=True)
        files = [f"--{name}-file={home}/munge.{name}" for name in ("key", "pid", "seed", "log")]
        start("munged", "--foreground", f"--socket={home}/munge.socket", *files)
        _wait((home / "munge.socket").exists, home)
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "localhost")
        _wait(lambda: ask("sinfo", "--noheader", "--partition=main", "--format=%t") == "idle", home)
        stack.callback(drain)
        yield conf


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _wait(condition, home):
    deadline = time.monotonic() + 90
    while not condition():
        if time.monotonic() > deadline:
            logs = "\n".join(f"{path.name}:\n{path.read_text()[-1500:]}" for path in home.glob("*.out"))
            raise TimeoutError(f"Slurm did not get there in time.\n{logs}")
        time.sleep(0.2)


def _stop(daemon):
    daemon.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        daemon.wait(15)
    daemon.kill()
    daemon.wait()


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), cluster() as path:
        print(f"export SLURM_CONF={path}", flush=True)
        while True:
            time.sleep(3600)
