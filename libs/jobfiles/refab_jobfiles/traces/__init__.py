"""Reads the workloads that `refab simulate` takes."""
