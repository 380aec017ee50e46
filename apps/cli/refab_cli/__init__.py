"""The `refab` command, which reads its arguments, calls the client and prints the results."""
