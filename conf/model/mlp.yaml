# Linear layers with ReLU between them.
name: mlp
