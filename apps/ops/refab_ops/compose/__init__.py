"""Sets up a deployment under Docker Compose (`refab deploy`): its secrets, its certificates and its start."""
