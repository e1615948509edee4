# A Slurm cluster whose nodes share this file system. A job that reaches its time limit saves and is requeued.
name: slurm
