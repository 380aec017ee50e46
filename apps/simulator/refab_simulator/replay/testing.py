"""The first release documented `replayed` under this path."""

from refab_replay.testing import replayed

__all__ = ["replayed"]
