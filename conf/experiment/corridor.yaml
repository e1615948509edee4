# @package _global_
# A stochastic program. train/p_right should end near 0.585786.
data: rollouts
model: corridor
optimizer: {name: adam, lr: 0.1}
trainer: {epochs: 12, batch_size: 32}
