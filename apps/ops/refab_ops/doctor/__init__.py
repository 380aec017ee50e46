"""Checks a cluster for `refab doctor`. Each check yields findings, and one that is not `ok` says what to do."""
