"""Answers to questions about jobs. Nothing here changes a record."""
