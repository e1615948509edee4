"""A task's model in JAX, with torch's initial weights. Images are channels-last, which XLA is fastest with."""

import jax
import jax.numpy as jnp
import numpy as np
from tasks import GPT, Task


def initial_weights(task: Task, classes: int, generator: np.random.Generator) -> dict:
    def layer(*shape):
        bound = np.prod(shape[:-1]) ** -0.5
        return [generator.uniform(-bound, bound, size).astype("float32") for size in (shape, shape[-1])]

    if task.hidden:
        return {"hidden": layer(task.side**2, task.hidden), "head": layer(task.hidden, classes)}
    if task.channels:
        features = task.channels[-1] * (task.side >> len(task.channels)) ** 2
        convolutions = [layer(3, 3, *pair) for pair in zip((1, *task.channels), task.channels, strict=False)]
        return {"convolutions": convolutions, "head": layer(features, classes)}
    width = GPT.width
    norm = [np.ones(width, "float32"), np.zeros(width, "float32")]
    sizes = {"qkv": (width, 3 * width), "out": (width, width), "up": (width, 4 * width), "down": (4 * width, width)}
    blocks = [{name: layer(*size) for name, size in sizes.items()} | {"norms": [norm] * 2} for _ in range(GPT.layers)]
    tables = [generator.normal(0, 0.1, (rows, width)).astype("float32") for rows in (classes, GPT.context)]
    return {"tables": tables, "blocks": blocks, "norm": norm, "head": layer(width, classes)}


def forward(task: Task, weights: dict, x: jax.Array) -> jax.Array:
    if task.hidden:
        return linear(jax.nn.relu(linear(x.reshape(len(x), -1), weights["hidden"])), weights["head"])
    if task.channels:
        for kernel, bias in weights["convolutions"]:
            x = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
            x = jax.nn.relu(max_pool(x + bias))
        return linear(x.reshape(len(x), -1), weights["head"])
    x = weights["tables"][0][x] + weights["tables"][1]
    for block in weights["blocks"]:
        x += linear(attention(linear(normalised(x, block["norms"][0]), block["qkv"])), block["out"])
        hidden = linear(normalised(x, block["norms"][1]), block["up"])
        x += linear(jax.nn.gelu(hidden, approximate=False), block["down"])
    return linear(normalised(x, weights["norm"]), weights["head"])


def linear(x, layer):
    return x @ layer[0] + layer[1]


def max_pool(x):
    """By a reshape, whose gradient is faster than that of reduce_window."""
    rows, height, width, channels = x.shape
    return x.reshape(rows, height // 2, 2, width // 2, 2, channels).max((2, 4))


def normalised(x, norm):
    return jax.nn.standardize(x, epsilon=1e-5) * norm[0] + norm[1]


def attention(qkv):
    rows, length, _ = qkv.shape
    query, key, value = qkv.reshape(rows, length, 3, GPT.heads, -1).transpose(2, 0, 3, 1, 4)
    scores = query @ key.swapaxes(-1, -2) * key.shape[-1] ** -0.5
    mixed = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -jnp.inf)) @ value
    return mixed.swapaxes(1, 2).reshape(rows, length, -1)
