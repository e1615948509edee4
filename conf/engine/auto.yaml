# NumPy for an mlrun.nn.Module.
name: auto
