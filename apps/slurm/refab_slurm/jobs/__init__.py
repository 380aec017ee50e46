"""Finds jobs, and describes them in Slurm's terms."""
