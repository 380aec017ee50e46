"""What a batch system or a container has granted to this worker: how much of the machine, and for how long."""
