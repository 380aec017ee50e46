"""Other schedulers. Each is installed apart from Refab and listens on loopback only."""
