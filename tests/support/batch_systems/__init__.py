"""Runs a real Slurm and HTCondor, Slurm's commands, and tools that were written for Slurm."""
