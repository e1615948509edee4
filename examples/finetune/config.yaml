# pip install transformers
# mlrun train conf=examples/finetune/config.yaml data.path=YOUR.csv
vars: {checkpoint: sentence-transformers/all-MiniLM-L6-v2}
data: {_target_: tickets.tickets, checkpoint: "${vars.checkpoint}", path: null}
model:
  _target_: transformers.AutoModelForSequenceClassification.from_pretrained
  pretrained_model_name_or_path: ${vars.checkpoint}
  num_labels: ${data:num_outputs}
optimizer:
  name: adamw
  lr: 1e-4
  groups:
    - {match: "*embeddings*", frozen: true}
    - {match: "classifier.*", lr_scale: 100}
    - {ndim: 1, weight_decay: 0}
scheduler: {name: cosine, warmup_steps: 2}
trainer: {epochs: 3, batch_size: 12, clip_norm: 1}
