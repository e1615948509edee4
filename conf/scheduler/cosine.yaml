# As torch's CosineAnnealingLR, over the whole run.
name: cosine
