"""Sets up and caches tables' records, and walks the data that they describe."""
