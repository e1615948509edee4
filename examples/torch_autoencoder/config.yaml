# mlrun train conf=examples/torch_autoencoder/config.yaml
data: {_target_: autoencoder.waves, length: 64, noise: 0.5, num_workers: 2}
model: {_target_: autoencoder.Autoencoder, length: "${data.length}", code: 8}
loss: {_target_: autoencoder.sparse_reconstruction, weight: 0.01}
optimizer: {name: adam, lr: 1e-2}
trainer: {epochs: 5, batch_size: 64, clip_norm: 1, monitor: val/reconstruction, mode: min}
