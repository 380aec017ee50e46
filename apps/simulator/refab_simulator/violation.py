"""Defines the error that the simulator raises where a real cluster would have broken a job."""


class Violation(AssertionError):
    """The decision code did something that no schedule may do."""
