# @package _global_
# A three-stage ResNet on Fashion-MNIST.
data: fashion_mnist
model: {name: resnet, channels: [16, 32, 64]}
optimizer: {name: adamw, lr: 5e-3}
scheduler: onecycle
trainer: {epochs: 6, batch_size: 128, monitor: val/accuracy}
