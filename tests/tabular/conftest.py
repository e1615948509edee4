import csv

import numpy as np
import pytest

import mlrun


def write(name, columns):
    with open(name, "w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])


@pytest.fixture
def train(project):
    """Trains on these columns with the defaults for a table."""

    def trained(columns, *overrides, target="y"):
        write("table.csv", columns)
        return mlrun.train(None, ["data=table", "data.path=table.csv", f"data.target={target}", *overrides])

    return trained


@pytest.fixture
def shop():
    """Inputs of each kind, and three targets that follow from them with some noise."""
    generator, rows = np.random.default_rng(0), 240
    size, town = generator.lognormal(size=rows).round(3), generator.integers(12, size=rows)
    gift, noise = generator.random(rows) < 0.4, generator.normal(size=(3, rows))
    return {
        "size": ["" if row % 17 == 0 else value for row, value in enumerate(size.tolist())],
        "town": [f"town {chr(97 + each)}" for each in town],
        "gift": np.where(gift, "yes", "no").tolist(),
        "colour": generator.choice(["red", "green"], rows).tolist(),
        "price": (1000 + 50 * np.log(size) + 100 * gift + 10 * noise[0]).round(1).tolist(),
        "box": np.array(["small", "medium", "large"])[np.digitize(np.log(size) + noise[1] / 3, [-0.5, 0.5])].tolist(),
        "late": np.where(town + 2 * noise[2] > 8, "yes", "no").tolist(),
    }
