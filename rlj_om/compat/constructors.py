"""Replaces a model's constructor without making pydantic's validation call it."""

from typing import Any


def wrap_constructor(cls: Any, constructor: Any) -> None:
    """Give a model this constructor, marked as pydantic's own if the one that it replaces was.

    Without the mark, pydantic would build every row through the constructor, which is slow.
    """
    constructor.__pydantic_base_init__ = getattr(cls.__init__, "__pydantic_base_init__", False)
    cls.__init__ = constructor
