"""Internal: run folders, with their locks, checkpoints and metric logs."""
