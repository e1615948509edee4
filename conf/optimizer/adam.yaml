# As torch.optim.Adam.
name: adam
