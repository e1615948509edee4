"""The work that every contender does. Standard library only, so that each script pays for its own imports alone."""

import argparse
from typing import NamedTuple

LR = 1e-3


class Task(NamedTuple):
    data: str
    side: int  # of the square, grey images
    batch_size: int
    hidden: int = 0  # the width of an MLP
    channels: tuple[int, ...] = ()  # of a CNN


TASKS = {
    "digits": Task("digits", 8, 32, hidden=64),
    "mlp": Task("fashion_mnist", 28, 128, hidden=128),
    "cnn": Task("fashion_mnist", 28, 128, channels=(16, 32)),
    "gpt": Task("text", 0, 16),
}


class GPT:
    """As conf=text_gpt has it. Its "epoch" is the steps from one validation to the next."""

    width, layers, heads, context = 64, 2, 4, 64
    lr, weight_decay, warmup = 1e-2, 0.01, 30
    steps, validation_batches = 200, 50


def parse_arguments() -> argparse.Namespace:
    """`key=value`, as Hydra takes them, so that one list of arguments suits every script."""
    parser = argparse.ArgumentParser()
    parser.add_argument("settings", nargs="+", metavar="key=value")
    pairs = (setting.split("=", 1) for setting in parser.parse_args().settings)
    return argparse.Namespace(**{key: int(value) if value.isdigit() else value for key, value in pairs})
