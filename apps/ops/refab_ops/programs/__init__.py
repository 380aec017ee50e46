"""Finds or fetches the programs that a local cluster needs, such as `nats-server`."""
