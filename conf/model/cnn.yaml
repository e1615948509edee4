# For each entry of channels: a 3x3 convolution, ReLU and 2x2 max-pooling.
name: cnn
