"""Ranks the rows of a full-text search from its index, before any row is fetched."""
