"""Internal: many runs from one config, on this machine or on Slurm. The sweep's folder is its only state."""
