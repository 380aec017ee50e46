"""What the services, the script reader and the commands for Slurm all need to know of Slurm."""
