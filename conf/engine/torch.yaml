# PyTorch, for a torch model, a LightningModule or a portable model.
name: torch
