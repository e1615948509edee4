"""`text_gpt` as a tight hand-written torch loop: fused attention and AdamW, and no logs or checkpoints."""

import json
import math
import time

import torch
from networks import tensors
from tasks import GPT, TASKS, parse_arguments
from torch import nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv, self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width)), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        heads = self.qkv(x).view(*x.shape[:2], 3, GPT.heads, -1).permute(2, 0, 3, 1, 4)
        x = x + self.out(scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, classes: int, width: int) -> None:
        super().__init__()
        self.tokens, self.positions = (nn.Parameter(torch.randn(rows, width) / 10) for rows in (classes, GPT.context))
        blocks = (Block(width) for _ in range(GPT.layers))
        self.layers = nn.Sequential(*blocks, nn.LayerNorm(width), nn.Linear(width, classes))

    def forward(self, x):
        return self.layers(nn.functional.embedding(x, self.tokens) + self.positions).flatten(0, 1)


def train(options) -> dict:
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    task = TASKS["gpt"]
    (tokens, _), (x_val, y_val) = (tensors(task, options.data, split) for split in ("train", "val"))
    model, windows = Transformer(int(tokens.max()) + 1, GPT.width), tokens.unfold(0, GPT.context + 1, 1)
    optimizer = torch.optim.AdamW(model.parameters(), GPT.lr, weight_decay=GPT.weight_decay, fused=True)
    ends, total = [], options.epochs * GPT.steps
    for step in range(total):
        progress = max(0, step - GPT.warmup) / (total - GPT.warmup)
        optimizer.param_groups[0]["lr"] = (
            GPT.lr * min(1, (step + 1) / GPT.warmup) * (1 + math.cos(math.pi * progress)) / 2
        )
        batch = windows[torch.randint(len(windows), (task.batch_size,))]
        optimizer.zero_grad()
        cross_entropy(model(batch[:, :-1]), batch[:, 1:].flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        if (step + 1) % GPT.steps == 0:
            with torch.no_grad():
                logits, y = torch.cat([model(part) for part in x_val.split(task.batch_size)]), y_val.flatten()
                loss, accuracy = cross_entropy(logits, y).item(), (logits.argmax(1) == y).float().mean().item()
            ends.append(time.perf_counter())
    return {"ends": ends, "loss": loss, "accuracy": accuracy}


if __name__ == "__main__":
    print(json.dumps(train(parse_arguments())))
