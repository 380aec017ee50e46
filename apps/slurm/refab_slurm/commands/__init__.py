"""One module for each program. Each has a function `run`, which takes the arguments and returns the exit status."""
