"""Readers for the formats of image files."""
