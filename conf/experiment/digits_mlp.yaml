# @package _global_
# A small MLP on the bundled digits. It takes about a second.
data: digits
model: {name: mlp, hidden: [128]}
optimizer: {name: adam, lr: 1e-2}
trainer: {epochs: 20, batch_size: 32}
