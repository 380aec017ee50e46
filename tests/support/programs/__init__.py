"""Finds or fetches other people's programs, such as database servers and MPI libraries."""
