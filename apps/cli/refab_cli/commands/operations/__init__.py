"""The commands that deploy, run and back up the services themselves."""
