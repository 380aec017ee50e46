"""The HTTP machinery that all routes share: the application, its limits, and reading and writing bodies."""
