"""The scheduler's decisions. Nothing here does I/O or reads a clock, so all of it can be simulated and replayed."""
