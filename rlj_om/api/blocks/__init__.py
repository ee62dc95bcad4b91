"""`transaction()` and `@atomic`, and the writes that are built on them."""
