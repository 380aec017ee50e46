"""Reads the files that people write for Refab: jobs, workflows, cluster files and workloads to simulate."""
