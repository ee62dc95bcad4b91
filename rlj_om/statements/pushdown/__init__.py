"""The planning that moves work into Redis, and the loading of the rows that SQLite still needs."""
