"""Refab beside other schedulers, on this machine and in one run."""
