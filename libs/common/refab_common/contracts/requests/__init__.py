"""The commands and queries with their replies, in one module for each service that answers them."""
