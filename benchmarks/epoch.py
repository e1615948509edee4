"""An epoch of Fashion-MNIST (batch 128, Adam, validation) on the NumPy engine, beside a tight torch loop."""

import argparse
import os
from functools import partial

from measure import compare, measure_mlrun, measure_peer

EPOCHS = {"mlp": 6, "cnn": 3}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=list(EPOCHS), action="append")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    options = parser.parse_args()
    for model in options.model or EPOCHS:
        settings = (f"model={model}", f"trainer.epochs={EPOCHS[model]}", f"engine.threads={options.threads}")
        contenders = {
            "mlrun, NumPy": partial(measure_mlrun, "data=fashion_mnist", "scheduler=constant", *settings),
            "tight torch loop": partial(measure_peer, "torch_loop.py", model, EPOCHS[model], options.threads),
        }
        compare(model, contenders, options.repeats)
