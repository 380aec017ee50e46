"""Describes each job option once, for the command, the Python client, YAML files and the manual.

An option is declared on its field of `JobSpec` with `declaration.option`. `JOB_OPTIONS` collects them all. It is
in `submission/job_option_table.py`, because it imports the contracts and the contracts import this package.
"""
