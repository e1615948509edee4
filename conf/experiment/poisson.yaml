# @package _global_
# A stochastic program. train/rate should end near 9.668715.
data: rollouts
model: poisson
optimizer: {name: adam, lr: 0.1}
trainer: {epochs: 12, batch_size: 64}
