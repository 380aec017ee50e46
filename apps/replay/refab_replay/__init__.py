"""Exports of a cluster's events, and what can be done with them away from it."""
