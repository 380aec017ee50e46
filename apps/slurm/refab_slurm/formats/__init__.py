"""Reads and writes text in Slurm's forms: tables, times, sizes and lists of hosts."""
