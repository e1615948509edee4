"""A torch.nn.Module, with mlrun's batches, loop and (unless the user brings one) optimizer."""
