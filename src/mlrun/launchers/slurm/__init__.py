"""Jobs on a Slurm cluster, submitted through submitit."""
