# As torch.optim.RMSprop.
name: rmsprop
