"""Internal: the models that a config can name. Their input and output sizes come from the data."""
