"""The tokens, the parser and the syntax tree of a SELECT statement."""
