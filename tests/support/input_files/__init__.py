"""Valid and damaged samples of the files that users write."""
