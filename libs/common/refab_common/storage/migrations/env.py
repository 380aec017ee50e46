"""Alembic runs this on the connection that `Database.migrate` lends it."""

from alembic import context

context.configure(connection=context.config.attributes["connection"])
context.run_migrations()
