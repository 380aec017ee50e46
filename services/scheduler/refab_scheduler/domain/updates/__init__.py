"""Updates, which change the options of jobs after their submission."""
