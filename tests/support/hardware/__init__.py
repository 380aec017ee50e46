"""Stand-ins for cards, image files and vendors' tools."""
