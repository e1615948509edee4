"""An epoch of Fashion-MNIST (batch 128, Adam, validation) on the torch engine, beside stock Lightning."""

import argparse
import os
from functools import partial

from measure import compare, measure_mlrun, measure_peer

EPOCHS = {"mlp": 4, "cnn": 2}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=list(EPOCHS), action="append")
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    options = parser.parse_args()
    for model in options.model or EPOCHS:
        engine = ("engine=torch", "engine.accelerator=cpu", f"engine.threads={options.threads}")
        settings = ("data=fashion_mnist", "scheduler=constant", f"model={model}", f"trainer.epochs={EPOCHS[model]}")
        contenders = {
            "mlrun, torch": partial(measure_mlrun, *engine, *settings),
            "stock Lightning": partial(measure_peer, "lightning_stock.py", model, EPOCHS[model], options.threads),
        }
        compare(model, contenders, options.repeats)
