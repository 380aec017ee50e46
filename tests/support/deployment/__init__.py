"""Helpers for the tests of Compose deployments, backups and the doctor."""
