"""Writes the HTML report of `refab simulate --report`."""
