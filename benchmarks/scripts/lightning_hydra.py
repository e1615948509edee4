"""The Lightning script as a Hydra application. `--multirun` runs every trial in this process, one after another."""

import json

import hydra
from lightning_stock import train


@hydra.main(config_path=".", config_name="lightning_hydra", version_base="1.3")
def main(config) -> None:
    print(json.dumps(train(config, config.lr, config.seed)))


if __name__ == "__main__":
    main()
