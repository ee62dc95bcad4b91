"""The model classes, and how a class statement becomes a table."""
