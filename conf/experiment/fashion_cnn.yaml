# @package _global_
# Two convolutions with BatchNorm on Fashion-MNIST.
data: fashion_mnist
model: {name: cnn, channels: [16, 32], hidden: [128], batch_norm: true, dropout: 0.2}
optimizer: {name: adam, lr: 3e-3}
trainer: {epochs: 14, batch_size: 128, monitor: val/accuracy}
