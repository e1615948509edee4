import shutil
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def user(project):
    shutil.copy(Path(__file__).with_name("user_code") / "feeds.py", project)
    (project / "run.yaml").write_text(
        "model: {_target_: feeds.Net}\nengine: {threads: 1}\ntrainer: {log_every_steps: 1}\n"
        "optimizer: {name: sgd, lr: 0.1, momentum: 0, weight_decay: 0}\nscheduler: constant\n"
    )
