seed: 0
dtype: float64
runs_dir: /example/project/runs
run_id: null
tags: []
vars: {}
engine:
  name: numpy
  threads: 2
  trace: true
model:
  name: mlp
  hidden: [2]
  dropout: 0.1
  batch_norm: false
data:
  name: digits
  val_fraction: null
  folds: null
  fold: 0
  split_seed: 0
optimizer:
  name: sgd
  lr: 0.1
  weight_decay: 0.0
  groups: []
  momentum: 0.0
  dampening: 0.0
  nesterov: false
scheduler:
  name: cosine
  interval: step
  warmup_steps: 0
  T_max: null
  eta_min: 0.0
loss:
  name: cross_entropy
  class_weights: null
  label_smoothing: 0.0
metrics: auto
trainer:
  epochs: 2
  max_steps: null
  batch_size: 360
  microbatch_size: 360
  shuffle: true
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
  stack: auto
