# mlrun train conf=examples/portable/config.yaml engine=torch
data: digits
model:
  _target_: model.GatedNet
  input_shape: ${data:input_shape}
  classes: ${data:num_outputs}
optimizer: {name: adamw, lr: 3e-3, groups: [{ndim: 1, weight_decay: 0}]}
trainer: {epochs: 10, batch_size: 64, monitor: val/accuracy}
