"""A table's definition as Redis holds it, and the documents, index entries and constraints that it describes."""
