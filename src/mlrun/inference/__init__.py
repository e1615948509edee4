"""A trained model at work: eval, predict and `mlrun.load`."""
