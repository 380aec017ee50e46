"""Answers that the gateway assembles from several services."""
