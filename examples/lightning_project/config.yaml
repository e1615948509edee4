# mlrun train conf=examples/lightning_project/config.yaml
data: {_target_: spirals.SpiralData, batch_size: 64}
model: {_target_: spirals.SpiralClassifier, lr: 0.01}
trainer: {epochs: 5, monitor: val_acc}
