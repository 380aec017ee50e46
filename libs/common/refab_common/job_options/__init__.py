"""Describes each job option once, for the command, the Python client, YAML files and the manual.

An option is declared on its field of `JobSpec` with `declaration.option`. `table.JOB_OPTIONS` collects them all.
"""
