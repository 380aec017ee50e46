"""Servers on loopback that keep what Refab sends to them."""
