"""The same training by hand in JAX: jitted, with donated state, and each epoch as one scan or as single steps.

With several rates or seeds, the trials are one model under vmap. Each epoch's scores go to a log.
"""

import itertools
import json
import os
import time

import numpy as np
from tasks import GPT, LR, TASKS, parse_arguments

options = parse_arguments()
if hasattr(os, "sched_setaffinity"):  # XLA starts a thread for each core that it finds
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: options.threads])

import jax  # noqa: E402
import jax.numpy as jnp  # noqa: E402
from jax_networks import forward, initial_weights  # noqa: E402

task = TASKS[options.task]
is_text = options.task == "gpt"


def scores(weights, x, y):
    logits = forward(task, weights, x)
    losses = -jnp.take_along_axis(jax.nn.log_softmax(logits), y[..., None], -1)
    return losses.mean(), (logits.argmax(-1) == y).mean()


def step(state, rows, data):
    """Adam, and for the transformer AdamW with clipping and its schedule."""
    weights, first, second, count, rate = state
    if is_text:
        windows = data[0][rows[:, None] + jnp.arange(GPT.context + 1)]
        x, y = windows[:, :-1], windows[:, 1:]
    else:
        x, y = data[0][rows], data[1][rows]
    (loss, _), grads = jax.value_and_grad(scores, has_aux=True)(weights, x, y)
    lr, decay = rate, 1.0
    if is_text:
        norm = jnp.sqrt(sum(jnp.vdot(grad, grad) for grad in jax.tree.leaves(grads)))
        grads = jax.tree.map(lambda grad: grad * jnp.minimum(1, 1 / (norm + 1e-6)), grads)
        progress = jnp.maximum(0, count - GPT.warmup) / (options.epochs * GPT.steps - GPT.warmup)
        lr = GPT.lr * jnp.minimum(1, (count + 1) / GPT.warmup) * (1 + jnp.cos(jnp.pi * progress)) / 2
        decay = 1 - lr * GPT.weight_decay
    count += 1
    first = jax.tree.map(lambda mean, grad: 0.9 * mean + 0.1 * grad, first, grads)
    second = jax.tree.map(lambda mean, grad: 0.999 * mean + 0.001 * grad * grad, second, grads)
    root = jnp.sqrt(1 - 0.999**count)
    size = lr * root / (1 - 0.9**count)
    weights = jax.tree.map(lambda w, m, v: w * decay - size * m / (jnp.sqrt(v) + 1e-8 * root), weights, first, second)
    return (weights, first, second, count, rate), loss


def scanned_epoch(state, order, data):
    full = len(order) - len(order) % task.batch_size
    batches = order[:full].reshape(-1, task.batch_size)
    state, losses = jax.lax.scan(lambda state, rows: step(state, rows, data), state, batches)
    return (step(state, order[full:], data)[0] if full < len(order) else state), losses.mean()


def load(split):
    x, y = (np.load(f"{options.data}/{task.data}_{split}_{key}.npy") for key in "xy")
    return jnp.asarray(x if is_text else x.reshape(len(x), task.side, task.side, 1)), jnp.asarray(y)


def train() -> list[dict]:
    rates, seeds = (str(getattr(options, key, usual)).split(",") for key, usual in (("lr", LR), ("seed", 0)))
    trials = list(itertools.product(map(float, rates), map(int, seeds)))
    data, (x_val, y_val) = load("train"), load("val")
    generators, classes = [np.random.default_rng(seed) for _, seed in trials], int(np.max(data[1])) + 1
    states = []
    for (rate, _), generator in zip(trials, generators, strict=True):
        weights = initial_weights(task, classes, generator)
        states.append((weights, *[jax.tree.map(np.zeros_like, weights)] * 2, np.float32(0), np.float32(rate)))

    def joined(parts):
        return np.stack(parts) if len(trials) > 1 else parts[0]

    def compiled(function, axes, **keys):
        return jax.jit(jax.vmap(function, axes) if len(trials) > 1 else function, **keys)

    def order_of(generator):
        if is_text:
            return generator.integers(len(data[0]) - GPT.context, size=GPT.steps * task.batch_size, dtype=np.int32)
        return generator.permutation(len(data[0])).astype(np.int32)

    state = jax.tree.map(lambda *parts: jnp.array(joined(parts)), *states)
    advance = compiled(scanned_epoch if options.mode == "scan" else step, (0, 0, None), donate_argnums=0)
    validate = compiled(scores, (0, None, None))
    # All at once is fastest for an MLP, and parts that fit the cache are for the others.
    size = len(x_val) if task.hidden else task.batch_size
    parts = [(x_val[start : start + size], y_val[start : start + size]) for start in range(0, len(x_val), size)]
    ends = []
    with open("metrics.jsonl", "w", buffering=1) as log:
        for _ in range(options.epochs):
            order, losses = joined([order_of(each) for each in generators]), []
            length = order.shape[-1] if options.mode == "scan" else task.batch_size
            for start in range(0, order.shape[-1], length):
                state, loss = advance(state, order[..., start : start + length], data)
                losses.append(loss)
            scored = [validate(state[0], x, y) for x, y in parts]
            loss, accuracy = np.average(np.array(scored), 0, [len(y) for _, y in parts])
            values = {"train": np.mean(np.array(losses), 0), "loss": loss, "accuracy": accuracy}
            print(json.dumps({name: value.tolist() for name, value in values.items()}), file=log)
            ends.append(time.perf_counter())
    return [{"ends": ends, "accuracy": float(each)} for each in np.ravel(accuracy)]


if __name__ == "__main__":
    print(*map(json.dumps, train()), sep="\n")
