# PyTorch, under a Lightning Trainer.
name: torch
