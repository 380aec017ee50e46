"""What the simulator raises in place of breaking a real job."""


class Violation(AssertionError):
    """The decision code did something that no schedule may do."""
