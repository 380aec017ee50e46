"""The channels through which a job's owner runs commands in it and reaches its ports."""
