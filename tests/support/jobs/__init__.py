"""Jobs and Python functions for tests to submit, and helpers that look at their results."""
