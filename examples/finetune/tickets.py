"""Support tickets, made from templates, to be sorted by topic. Validation uses wordings that training never sees."""

import torch
from transformers import AutoTokenizer

TOPICS = [
    ["I was charged twice", "please refund my payment", "the invoice total is wrong", "my card was billed again"],
    ["my parcel has not arrived", "the courier lost the box", "where is my delivery", "the shipment is late"],
    ["I forgot my password", "my account is locked", "the login page rejects me", "I cannot sign in"],
]
OPENINGS = ["Hello,", "Urgent:", "Hi team,", "Sorry, but", "Since Monday", "Once more,", "Good morning.", "Help,"]


def tickets(checkpoint):
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)

    def samples(wordings):
        return [
            (f"{opening} {text}.", topic)
            for topic, texts in enumerate(TOPICS)
            for text in texts[wordings]
            for opening in OPENINGS
        ]

    def collate(batch):
        texts, labels = zip(*batch, strict=True)
        return dict(tokenizer(list(texts), padding=True, return_tensors="pt")), torch.tensor(labels)

    return {"train": samples(slice(3)), "val": samples(slice(3, None)), "collate_fn": collate}
