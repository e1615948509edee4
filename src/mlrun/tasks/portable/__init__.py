"""An mlrun.nn.Module, which every engine can run."""
