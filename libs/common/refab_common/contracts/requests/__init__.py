"""Commands and queries with their replies, in a module for each service that answers."""
