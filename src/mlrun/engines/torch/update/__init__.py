"""An update Graph as a few torch kernels that each take many tensors, and write to the live ones in place."""
