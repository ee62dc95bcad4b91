"""How a model that differs from its table's record still reads and writes it."""
