"""A tight hand-written torch loop: fused Adam, all tensors in memory, and no logs or checkpoints."""

import json
import time

import torch
from networks import network, tensors
from tasks import LR, TASKS, parse_arguments
from torch.nn.functional import cross_entropy


def train(options) -> dict:
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    task = TASKS[options.task]
    x, y, x_val, y_val = (
        tensor.to(options.device) for split in ("train", "val") for tensor in tensors(task, options.data, split)
    )
    model = network(task).to(options.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=LR, fused=True)
    ends = []
    for _ in range(options.epochs):
        for rows in torch.randperm(len(x), device=options.device).split(task.batch_size):
            optimizer.zero_grad()
            cross_entropy(model(x.index_select(0, rows)), y[rows]).backward()
            optimizer.step()
        with torch.no_grad():
            logits = torch.cat([model(part) for part in x_val.split(task.batch_size)])
            loss, accuracy = cross_entropy(logits, y_val).item(), (logits.argmax(1) == y_val).float().mean().item()
        ends.append(time.perf_counter())
    return {"ends": ends, "loss": loss, "accuracy": accuracy}


if __name__ == "__main__":
    print(json.dumps(train(parse_arguments())))
