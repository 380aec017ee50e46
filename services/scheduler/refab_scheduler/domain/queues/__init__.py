"""The queues of waiting jobs, and the order in which they are served."""
