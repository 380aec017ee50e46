"""Has one module for each group of commands.

`refab --help` imports them all, so they import pydantic, Rich and the services only inside a command. They can write
`refab.Client()`, because `refab` imports its names on first use.
"""
