"""What the operator sets up for the users of Slurm's commands, and how it applies to a batch script's job."""
