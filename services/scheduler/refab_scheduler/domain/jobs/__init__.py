"""The life of a job off the workers: submission, dependencies, holds, its end and its rescue."""
