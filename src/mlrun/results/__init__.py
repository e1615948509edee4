"""Internal: what follows training. `viewing` and `report` only read folders; `using` and `exporting` run the model."""
