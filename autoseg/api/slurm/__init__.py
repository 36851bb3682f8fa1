"""Running the pipeline of `run` as a chain of Slurm jobs."""
