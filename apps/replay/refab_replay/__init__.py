"""Reads, redacts and replays exports of a cluster's events. None of it needs a running cluster."""
