"""Queries that stay live, and the durable feed of a table's changes."""
