# A small residual network.
name: resnet
