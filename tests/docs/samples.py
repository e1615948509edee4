"""The files that the manual's commands name without showing them."""

from pathlib import Path

import numpy as np
from PIL import Image

from docs.manual import ROOT


def write_samples():
    generator, lines = np.random.default_rng(0), ["id,name,height,soil,species"]
    for row in range(60):
        height, soil = generator.normal(10 + 4 * (row % 3)), ("clay", "sand")[row % 2]
        lines.append(f"P{row},plant no. {row},{height:.2f},{soil},{('fern', 'ivy', 'moss')[row % 3]}")
    Path("plants.csv").write_text("\n".join(lines) + "\n")
    Path("new.csv").write_text("\n".join(lines[:7]) + "\n")
    risk, grade = generator.normal(size=300), generator.choice(["a", "b"], 300)
    status = np.where(risk + generator.normal(size=300) > 1, "bad", "good")
    loans = zip(risk.round(2), grade, status, generator.normal(500 + 40 * risk, 20).round(), strict=True)
    lines = ["risk,grade,status,cost", *(",".join(map(str, loan)) for loan in loans)]
    Path("loans.csv").write_text("\n".join(lines[:-40]) + "\n")
    Path("new_loans.csv").write_text("\n".join(lines[:1] + lines[-40:]) + "\n")
    for number in range(20):
        folder = Path("photos", ("cat", "dog")[number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generator.integers(0, 255, (16, 16, 3), np.uint8)).save(folder / f"{number}.png")
    Path("book.txt").write_text("The quick brown fox jumps over the lazy dog.\n" * 200)
    x = generator.normal(size=(100, 3))
    np.savez("d.npz", x_train=x, y_train=x[:, 0] > 0)
    Path("my.yaml").write_text("data: digits\n")
    Path("examples").symlink_to(ROOT / "examples")
