"""Talking to servers. Operations are generators of effects; the drivers here carry them out."""
