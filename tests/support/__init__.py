"""Helpers and fixtures that the tests of every package share."""
