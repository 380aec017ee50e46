"""The data that the scheduler's parts share: jobs and their states, queues and allocations."""
