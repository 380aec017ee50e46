"""The scheduler service, which decides when and where each job runs. README.md has a map."""
