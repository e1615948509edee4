import numpy as np
import pytest


@pytest.fixture
def blobs(project):
    """Overrides for 50 training, 13 validation and 11 test rows of three classes."""
    rng = np.random.default_rng(0)
    arrays = {}
    for split, rows in {"train": 50, "val": 13, "test": 11}.items():
        y = np.arange(rows) % 3
        arrays |= {f"x_{split}": rng.normal(size=(rows, 4)) + np.eye(3, 4)[y] * 1.5, f"y_{split}": y}
    np.savez("blobs.npz", **arrays)
    return ["data=arrays", "data.path=blobs.npz", "model.hidden=[8]", "trainer.batch_size=16", "trainer.epochs=6"]
