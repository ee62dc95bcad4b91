"""Bringing a table up to date with its model."""
