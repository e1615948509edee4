# @package _global_
# A small transformer on the language reference that comes with Python. Add data.path=FILE for your own text.
data: {name: text, unit: chars, context: 64}
model: {name: gpt, width: 64, layers: 2, heads: 4}
optimizer: {name: adamw, lr: 1e-2, weight_decay: 0.01}
scheduler: {name: cosine, warmup_steps: 30}
trainer: {max_steps: 1000, batch_size: 16, validate_every_steps: 200, max_val_batches: 50, clip_norm: 1.0}
metrics: [perplexity, accuracy]
