"""Texts and their labels, from a CSV file. The support tickets in tickets.csv are model-written and model-labelled."""

import csv
import random
from pathlib import Path

import torch
from transformers import AutoTokenizer


def tickets(checkpoint, path=None):
    """A fifth of the texts are for validation. The copies of a text stay on one side."""
    with Path(path or Path(__file__).with_name("tickets.csv")).open(encoding="utf-8-sig", newline="") as file:
        rows = [(row.get("text"), (row.get("label") or "").strip()) for row in csv.DictReader(file)]
    if len(rows) < 5 or not all(text and label for text, label in rows):
        raise ValueError("the file needs the columns text and label, and at least five rows, each with both.")
    classes, distinct = sorted({label for _, label in rows}), sorted({text for text, _ in rows})
    held_out = set(random.Random(0).sample(distinct, len(distinct) // 5))
    samples = [(text, classes.index(label)) for text, label in rows]
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)

    def collate(batch):
        texts, labels = zip(*batch, strict=True)
        return dict(tokenizer(list(texts), padding=True, truncation=True, return_tensors="pt")), torch.tensor(labels)

    return {
        "train": [(text, label) for text, label in samples if text not in held_out],
        "val": [(text, label) for text, label in samples if text in held_out],
        "collate_fn": collate,
        "classes": classes,
        "tokenizer": tokenizer,
    }
