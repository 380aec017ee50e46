"""Advance reservations: choosing their resources, clearing those, and taking each from its addition to its end."""
