"""Turns a query and the stores of its tables into a plan. Nothing here does I/O."""
