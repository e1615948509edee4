# As torch.optim.AdamW.
name: adamw
