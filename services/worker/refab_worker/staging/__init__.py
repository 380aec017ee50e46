"""Moves a job's files to and from its node, and wraps its command in a conda environment or a container."""
