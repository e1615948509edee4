"""How many held-out rows the default table model's 80% intervals cover, on the larger regression tables.

python benchmarks/intervals.py [SPLITS] [key=value ...]
"""

import json
import logging
import sys
import tempfile
from pathlib import Path

import numpy as np
from table_list import HELD_OUT, TUNING

import mlrun

NAMES = ("concrete", "ames", "deliveries", "diamonds")


def coverages(table, seed, overrides):
    """As the model gives its quantiles, and as `predict` does."""
    train, test = table.split(seed)
    with tempfile.TemporaryDirectory() as folder:
        train.to_csv(path := Path(folder, "train.csv"), index=False)
        data = ["data=table", f"data.path={path}", f"data.target={table.target}", f"runs_dir={folder}/runs"]
        run = mlrun.train(None, [*data, "loss=quantile", *overrides])
        model, scaling = mlrun.load(run), json.loads((run.dir / "data.json").read_text())["preprocessing"]["target"]
        raw = np.sort(model.outputs(test)) * scaling["std"] + scaling["mean"]
        y = test[table.target].to_numpy()
        return [np.mean((each[:, 0] <= y) & (y <= each[:, -1])) for each in (raw, model.predict_quantiles(test))]


def main(splits="3", *overrides):
    logging.disable(logging.WARNING)
    print("| Table | Before calibration | Calibrated | Each split |\n| --- | --- | --- | --- |")
    for table in (each for each in (*TUNING, *HELD_OUT) if each.name in NAMES):
        raw, calibrated = np.array([coverages(table, seed, overrides) for seed in range(int(splits))]).T
        each = ", ".join(f"{share:.1%}" for share in calibrated)
        print(f"| {table.name} | {raw.mean():.1%} | {calibrated.mean():.1%} | {each} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
