# @package _global_
# One hidden layer on Fashion-MNIST.
data: fashion_mnist
model: {name: mlp, hidden: [256], dropout: 0.2}
optimizer: {name: adam, lr: 1e-3}
trainer: {epochs: 30, batch_size: 128, monitor: val/accuracy}
