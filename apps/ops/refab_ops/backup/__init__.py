"""Writes a cluster's state to one file (`refab backup`), and brings it back (`refab restore`).

The code is synchronous, but PostgreSQL's driver is not. So `files.py` runs it inside SQLAlchemy's `greenlet_spawn`,
and it calls coroutines through `await_only`.
"""
