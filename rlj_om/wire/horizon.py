"""Tells cached tables when this process has written, or has seen the server at a later moment than they may have."""

marker = object()  # a cached table that has caught up since this was made is behind nothing that the process knows


def advance() -> None:
    """Make every cached table catch up before it is next read."""
    global marker
    marker = object()
