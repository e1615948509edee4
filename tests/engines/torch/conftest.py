import shutil
from pathlib import Path

import pytest

CONFIGS = {
    "portable": """
engine: torch
data: {_target_: rows.noisy}
model: {name: mlp, hidden: [8], dropout: 0.2, batch_norm: true}
metrics: [accuracy, f1]
trainer: {epochs: 3, batch_size: 16, log_every_steps: 1}
""",
    "torch": """
data: {_target_: rows.noisy}
model: {_target_: nets.Net}
metrics: [accuracy, f1]
trainer: {epochs: 3, batch_size: 16, log_every_steps: 1}
""",
    "lightning": """
data: {_target_: lit.Data}
model: {_target_: lit.Classifier}
trainer: {epochs: 3, log_every_steps: 1}
""",
}


@pytest.fixture
def user(project):
    """A user's folder, with their modules and a config for each tier."""
    for module in Path(__file__).with_name("user_code").glob("*.py"):
        shutil.copy(module, project)
    for tier, text in CONFIGS.items():
        (project / f"{tier}.yaml").write_text(text)
    return project
