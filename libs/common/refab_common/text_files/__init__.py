"""Reads the text and YAML files that people write, with errors that name the line."""
