"""Running training as a job that outlives its failures, under Slurm or on one machine."""
