"""Helpers for tests that run the services' cores in memory, on a simulated clock."""
