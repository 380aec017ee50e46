"""A service's database, on SQLite or PostgreSQL, and the versions and migrations of what Refab stores."""
