"""What `Order.total` is, and the conditions, functions, sort keys and relations that are built from it."""
