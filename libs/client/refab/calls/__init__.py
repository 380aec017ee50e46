"""The base classes of `Client`. Each has the methods for one topic."""
