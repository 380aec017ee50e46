"""Runs a service's core as a process: it reads events, calls the core, commits the result and publishes it."""
