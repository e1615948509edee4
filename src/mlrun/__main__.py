import os
import sys

# `python -m` puts the working directory first on the import path, and that may be someone else's run folder.
if not sys.flags.safe_path and sys.path[0] == os.getcwd():
    del sys.path[0]

from mlrun.cli import main

main()
