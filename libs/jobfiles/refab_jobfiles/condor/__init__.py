"""Reads HTCondor's submit files and DAGMan files."""
