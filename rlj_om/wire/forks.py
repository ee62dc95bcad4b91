"""What a forked child must not take over from its parent."""

import os
from collections.abc import Callable


def after_fork(reset: Callable[[], object]) -> None:
    """Register a function to be called in each forked child, on the systems that fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)
