"""Finding where rows, indexes and constraints disagree."""
