"""Queries: what they hold, how they run, their results, and the writes that go by a query."""
