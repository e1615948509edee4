"""What `Job.command` runs."""

import sys

from mlrun.experiment.signals import catching_signals
from mlrun.launchers.job import decode_job

if __name__ == "__main__":
    with catching_signals() as stop:
        decode_job(sys.argv[1]).run(stop)
