# With model=tabular, this lies between config.yaml and your own settings. The trainer's keys follow the data's size.
model: tabular
optimizer:
  name: adamw
  lr: 0.03
  betas: [0.9, 0.95]
  weight_decay: 0.1
