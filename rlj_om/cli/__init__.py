"""The `rlj` command."""
