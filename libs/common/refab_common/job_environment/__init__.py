"""The parts of a job's environment on which the client, the worker and `srun` have to agree.

`refab submit` and the worker's launcher import these modules, so they must stay cheap to import.
"""
