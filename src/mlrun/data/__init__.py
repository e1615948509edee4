"""Internal: data sets, their file formats, and the batches that each step is fed."""
