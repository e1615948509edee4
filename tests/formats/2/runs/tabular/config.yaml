seed: 0
dtype: float64
runs_dir: /example/project/runs
run_id: null
tags: []
vars: {}
engine:
  name: numpy
  threads: 1
  trace: true
  compile: false
model:
  name: tabular
  hidden: [4]
  dropout: 0.0
  batch_norm: false
  members: 2
  bins: null
data:
  name: table
  val_fraction: null
  folds: null
  fold: 0
  split_seed: 0
  positive: null
  path: /example/project/plants.csv
  val_path: null
  test_path: null
  group_by: null
  rules: 2
  target: species
  task: null
  weight: null
  ignore: []
  categorical: []
  text: []
  keep: []
  detect: [text, mixed_targets, outliers]
  time_by: auto
  missing: []
  separator: null
  encoding: null
  decimal: null
  header: null
  sheet: null
  day_first: null
optimizer:
  name: adamw
  lr: 0.03
  weight_decay: 0.1
  groups: []
  betas: [0.9, 0.95]
  eps: 1.0e-08
  amsgrad: false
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
  ignore_index: -100
metrics: auto
trainer:
  epochs: 4
  max_steps: null
  batch_size: 32
  microbatch_size: 32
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
  early_stop_patience: 40
  clip_norm: null
  clip_value: null
  track_grad_norm: null
  ema_decay: 0.5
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
