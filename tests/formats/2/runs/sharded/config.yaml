seed: 0
dtype: float64
runs_dir: /example/project/runs
run_id: null
tags: []
vars: {}
engine:
  name: torch
  threads: 1
  accelerator: cpu
  devices: 2
  num_nodes: 1
  precision: null
  compile: false
  deterministic: true
  tf32: false
  shard: true
  group_size: null
  activation_checkpointing: false
  callbacks: []
  trainer_args: {}
model:
  _target_: own.Adapted
data:
  _target_: own.rows
optimizer:
  name: adamw
  lr: 0.1
  weight_decay: 0.01
  groups: []
  betas: [0.9, 0.999]
  eps: 1.0e-08
  amsgrad: false
scheduler:
  name: wsd
  interval: step
  warmup_steps: 0
  decay_fraction: 0.25
  decay_steps: null
  decay_type: linear
  min_lr_ratio: 0.0
loss:
  name: cross_entropy
  class_weights: null
  label_smoothing: 0.0
  ignore_index: -100
metrics:
- accuracy
- _target_: own.stopper
trainer:
  epochs: 3
  max_steps: null
  batch_size: 4
  microbatch_size: 2
  shuffle: true
  drop_last: false
  log_every_steps: null
  checkpoint_every_steps: null
  keep_checkpoints: 1
  validate_every_epochs: null
  validate_every_steps: null
  max_val_batches: null
  monitor: null
  mode: null
  early_stop_patience: null
  clip_norm: null
  clip_value: null
  track_grad_norm: null
  ema_decay: null
  init_from: null
  init_skip: []
trackers: []
launcher:
  name: local
  workers: null
sweep:
  params: {}
  cases: []
  trials: null
  sampler: auto
  pruner: null
  seed: 0
  startup_trials: 5
  warmup_validations: 1
  reduction_factor: 3
  confirm: 0
  stack: auto
