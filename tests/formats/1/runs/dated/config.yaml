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
model:
  _target_: own.net
  inputs: ${data:input_shape}
  outputs: ${data:num_outputs}
data:
  name: table
  val_fraction: 0.2
  folds: null
  fold: 0
  split_seed: 0
  path: /example/project/plants.csv
  val_path: null
  test_path: /example/project/plants.csv
  target: species
  task: null
  ignore: [id]
  categorical: []
  group_by: null
  time_by: null
  missing: []
  separator: null
  encoding: null
  decimal: null
  header: null
  sheet: null
  day_first: null
optimizer:
  name: adam
  lr: 0.03
  weight_decay: 0.0
  groups: []
  betas: [0.9, 0.999]
  eps: 1.0e-08
  amsgrad: false
scheduler:
  name: plateau
  interval: step
  warmup_steps: 0
  mode: null
  factor: 0.5
  patience: 0
  threshold: 0.2
  threshold_mode: rel
  cooldown: 0
  min_lr: 0.0
  eps: 1.0e-08
loss:
  name: cross_entropy
  class_weights: null
  label_smoothing: 0.0
metrics: [accuracy, auroc]
trainer:
  epochs: 4
  max_steps: null
  batch_size: 8
  microbatch_size: 8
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
  stack: auto
