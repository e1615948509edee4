# @package _global_
# A small CNN on the bundled digits.
data: digits
model: {name: cnn, channels: [16, 32]}
optimizer: {name: adam, lr: 1e-2}
trainer: {epochs: 20, batch_size: 32}
