"""Runs the `refab` command in the test's process, on a terminal, or as a page of the manual shows it."""
