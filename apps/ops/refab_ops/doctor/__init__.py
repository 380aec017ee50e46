"""`refab doctor`: each check gives findings, and each finding that is not `ok` says what to do."""
