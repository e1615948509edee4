"""What `Job.command` runs."""

import sys

from mlrun.launchers.job import decode_job
from mlrun.runs.signals import catching_signals

if __name__ == "__main__":
    with catching_signals() as stop:
        decode_job(sys.argv[1]).run(stop)
