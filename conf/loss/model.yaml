# The model computes its own loss.
name: model
