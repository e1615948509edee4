# As torch.optim.SGD.
name: sgd
