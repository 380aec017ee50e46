"""One module for each group of commands.

`refab --help` imports them all, so they import pydantic, Rich, the client and the services only inside a command.
"""
