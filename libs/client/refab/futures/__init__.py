"""Runs Python functions as jobs: `refab.Executor`, its futures, and the back end for joblib."""
