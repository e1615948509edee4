"""A plain torch loop with fused AdamW and torch.save. It prints the seconds of each step and of each save."""

import json
import sys
import time

import torch
from gpt import GPT, tokens
from torch.nn import functional

size, frozen, batch, length, steps, every = json.loads(sys.argv[1])
data, model = tokens(size, batch * steps, length, batch), GPT(size, frozen)
optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], fused=True)
seconds = {"steps": [], "saves": []}


def loss(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(model(x).flatten(0, 1), y.flatten())


for step, (x, y) in enumerate(zip(*(each.split(batch) for each in data["train"]), strict=True), 1):
    start = time.perf_counter()
    optimizer.zero_grad()
    loss(x, y).backward()
    optimizer.step()
    seconds["steps"].append(time.perf_counter() - start)
    if step % every == 0:
        with torch.no_grad():
            loss(*data["val"])
        start = time.perf_counter()
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")
        seconds["saves"].append(time.perf_counter() - start)
print(json.dumps(seconds))
