"""Rules about what a job may use on a node, which several services must apply in the same way."""
