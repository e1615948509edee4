# As torch's ReduceLROnPlateau, watching trainer.monitor at each validation.
name: plateau
