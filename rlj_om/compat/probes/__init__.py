"""Quick trials of the private parts of each library. They run at import, and do no I/O."""


def expect(holds: object, assumption: str) -> None:
    """Raise RuntimeError unless an assumption holds. An `assert` would vanish under `python -O`."""
    if not holds:
        raise RuntimeError(f"it no longer holds that {assumption}")
