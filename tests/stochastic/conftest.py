import json
import shutil
from pathlib import Path

import pytest


@pytest.fixture
def own(project):
    """Writes a config for one of own_programs.py, and returns its name."""
    shutil.copy(Path(__file__).with_name("own_programs.py"), project)

    def write(target, /, **arguments):
        config = {
            "model": {"_target_": f"own_programs.{target}", **arguments},
            "data": {"name": "rollouts", "steps_per_epoch": 2},
            "optimizer": {"name": "adam", "lr": 0.1},
            "trainer": {"epochs": 4, "batch_size": 8},
        }
        Path("own.yaml").write_text(json.dumps(config))
        return "own.yaml"

    return write
