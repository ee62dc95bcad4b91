"""The sorted-set indexes that every backend has: keeping them current, and finding ranges in them."""
