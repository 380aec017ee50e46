"""What happens to jobs that are on workers: their results, evictions, users' actions and restores."""
