"""What `Job.command` runs. Its arguments are the job's class, and its fields as JSON."""

import json
import pkgutil
import sys
from pathlib import Path

from mlrun.launchers.job import Resources

if __name__ == "__main__":
    fields = json.loads(sys.argv[2])
    fields.update(folder=Path(fields["folder"]), log=Path(fields["log"]), resources=Resources(**fields["resources"]))
    pkgutil.resolve_name(sys.argv[1])(**fields).run()
