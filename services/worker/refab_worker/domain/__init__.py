"""The worker's decisions. Nothing here does I/O, so the simulator and replays run this same code."""
