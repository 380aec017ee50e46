"""`refab backup` and `refab restore`."""
