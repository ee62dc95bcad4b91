"""Plain data: value kinds, table definitions, expressions and the stored form."""
