# pip install transformers peft
# mlrun train conf=examples/lora/config.yaml data.path=YOUR.txt
vars: {checkpoint: distilbert/distilgpt2}
data: {_target_: lora.passages, checkpoint: "${vars.checkpoint}", path: null, context: 64}
model: {_target_: lora.with_adapter, checkpoint: "${vars.checkpoint}", rank: 4}
loss: model
optimizer: {name: adamw, lr: 3e-3, weight_decay: 0}
scheduler: {name: wsd, warmup_steps: 2}
trainer: {epochs: 3, batch_size: 4, clip_norm: 1}
