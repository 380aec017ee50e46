"""The conditions that keep a job out of its queue. `dependencies.py` combines them all."""
