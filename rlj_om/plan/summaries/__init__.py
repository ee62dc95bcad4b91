"""The ways to read a table as groups of rows, with counts and sums from its indexes."""
