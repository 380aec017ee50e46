"""Runs job steps. A *step* is one call of `srun`, and its *tasks* are the processes that this call starts.

This code runs inside jobs, where its memory counts as the job's, so it imports neither the client nor asyncio.
"""
