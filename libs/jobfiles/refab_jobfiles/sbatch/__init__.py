"""Reads Slurm batch scripts, which state their options in `#SBATCH` lines."""
