"""A torch module as the subject of a gradient check."""
