"""Helpers for working with the operating system: files, processes, users, sockets, logs and retries."""
