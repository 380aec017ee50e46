"""A cluster on this machine: plain processes under one supervisor, with their state in one folder."""
