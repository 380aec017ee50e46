"""Starts a worker on a node, and enrols the node with the cluster first where that is needed."""
