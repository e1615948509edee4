"""The files that the manual's commands name without showing them."""

from pathlib import Path

import numpy as np
from PIL import Image

from docs.manual import ROOT, shown_files


def write_samples():
    generator = np.random.default_rng(0)
    for number in range(20):
        folder = Path("photos", ("cat", "dog")[number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(0, 255, (16, 16, 3), np.uint8)).save(folder / f"{number}.png")
    Path("book.txt").write_text("The quick brown fox jumps over the lazy dog.\n" * 200)
    x = generator.normal(size=(100, 3))
    np.savez("d.npz", x_train=x, y_train=x[:, 0] > 0)
    Path("my.yaml").write_text("data: digits\n")
    Path("train.py").write_text(shown_files("scripts.md")["train.py"])
    Path("examples").symlink_to(ROOT / "examples")
