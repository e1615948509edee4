"""Internal: the engine that trains with PyTorch, under a Lightning Trainer."""
