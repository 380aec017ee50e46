"""The conditions on a job's start other than the end of named jobs. `jobs/dependencies.py` combines them all."""
