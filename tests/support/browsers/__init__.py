"""Starts browsers, and takes the steps in them that the dashboard's tests share."""
