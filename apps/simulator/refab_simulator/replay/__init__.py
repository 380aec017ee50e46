"""Replay is in `refab_replay`. This package keeps the import path that the first release documented."""
