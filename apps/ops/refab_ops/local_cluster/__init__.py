"""Runs a cluster on this machine: plain processes under one supervisor, with all their state in one home folder."""
