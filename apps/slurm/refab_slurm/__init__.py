"""Slurm's commands, such as `sbatch` and `squeue`, as programs that work on a Refab cluster."""
