"""The worker service, which runs one node's jobs and looks after its devices. See the README beside this package."""
