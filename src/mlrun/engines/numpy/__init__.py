"""Internal: the engine that runs Graphs with mlrun's own autograd."""
