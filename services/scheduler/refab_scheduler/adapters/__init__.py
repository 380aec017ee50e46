"""The scheduler's code that touches the world: its database, other services and policy files."""
