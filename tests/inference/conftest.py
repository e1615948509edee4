import io

import numpy as np
import pandas as pd
import pytest

import mlrun


def _loans(rows, seed):
    """`risk` and `grade` decide everything, and `noise` nothing. The chance of a default and the spread are known."""
    generator = np.random.default_rng(seed)
    risk, grade = generator.normal(size=rows), generator.choice(["low", "mid", "top"], rows)
    chance = 1 / (1 + np.exp(2.6 - 1.5 * risk - (grade == "low")))
    spread = np.where(grade == "low", 30, 5)
    return pd.DataFrame(
        {
            "risk": risk.round(3),
            "grade": grade,
            "noise": generator.normal(size=rows).round(3),
            "status": np.where(generator.random(rows) < chance, "bad", "good"),
            "cost": (500 + 40 * risk + spread * generator.normal(size=rows)).round(2),
            "fee": (3 - risk + generator.normal(size=rows)).round(2),
            "chance": chance,
        }
    )


class Loans:
    """loans.csv to train on, and new.csv."""

    def __init__(self, cli):
        self._cli, self.old, self.new = cli, _loans(1200, 0), _loans(2000, 1)
        self.old.to_csv("loans.csv", index=False)
        self.new.to_csv("new.csv", index=False)

    def settings(self, *targets):
        ignored = [name for name in ("status", "cost", "fee", "chance") if name not in targets]
        data = ["data=table", "data.path=loans.csv", f"data.target=[{','.join(targets)}]", f"data.ignore={ignored}"]
        return [*data, "model=mlp", "model.hidden=[16]", "optimizer.lr=0.02", "trainer.epochs=6"]

    def train(self, targets, *overrides):
        return mlrun.train(None, [*self.settings(*targets.split(",")), *overrides])

    def sweep(self, target, *overrides):
        """Returns the sweep's JSON."""
        by_key = {each.partition("=")[0]: each for each in (*self.settings(target), "trainer.epochs=2", *overrides)}
        return self._cli("sweep", *by_key.values(), "--json")

    def predict(self, run, *options, file="new.csv"):
        return pd.read_csv(io.StringIO(self._cli("predict", run, file, *options).stdout))


@pytest.fixture
def loans(cli):
    return Loans(cli)
