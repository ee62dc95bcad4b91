"""The binder, which resolves the names in a parsed statement and gives each expression its type."""
