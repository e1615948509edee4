# @package _global_
# A stochastic program. train/mean should end near 1.5, and train/std near 0.5.
data: rollouts
model: variational
optimizer: {name: adam, lr: 0.1}
trainer: {epochs: 12, batch_size: 32}
