# mlrun train conf=examples/stochastic_control/balance.yaml
# A random policy keeps the pole up for about 22 ticks. train/ticks should end near the limit of 100.
model: {_target_: balance.Balance, hidden: 16, max_ticks: 100, latency: 0.0}
data: {name: rollouts, steps_per_epoch: 3}
optimizer: {name: adam, lr: 0.03}
trainer: {epochs: 8, batch_size: 16}
