"""A deployment under Docker Compose: its secrets, its certificates and its start."""
