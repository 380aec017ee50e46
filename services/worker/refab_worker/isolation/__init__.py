"""Cgroups and the other means that keep jobs from devices, from each other and from the worker."""
