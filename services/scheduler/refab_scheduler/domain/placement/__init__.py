"""The search for nodes with room, which runs the plugins and proposes allocations."""
