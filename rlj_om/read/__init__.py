"""Runs a plan, page by page, as of one instant."""
