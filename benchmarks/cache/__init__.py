"""Reads of cached tables, beside the same tables uncached, redis-om and SQLAlchemy on PostgreSQL."""
