"""Runs the services' own cores in memory and in simulated time, for `refab simulate` and for tests."""
