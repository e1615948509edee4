# As torch's CosineAnnealingWarmRestarts, with three cycles in the run.
name: cosine_restarts
