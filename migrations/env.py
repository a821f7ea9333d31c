"""Runs revisions in the transaction, and under the lock, of `schema.migrate_database`."""

from alembic import context

context.configure(connection=context.config.attributes["connection"], transactional_ddl=True)
context.run_migrations()
