"""Relations and SQL's joins for Redis."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rlj_om.exports import *  # noqa: F403
else:
    # The library loads at first use, so that pytest's plugin and `rlj --help` do not wait for it.
    def __getattr__(name):
        exports = import_module("rlj_om.exports")
        for key in ("__all__", *exports.__all__):
            globals().setdefault(key, getattr(exports, key))
        if name not in globals():
            raise AttributeError(f"module 'rlj_om' has no attribute {name!r}")
        return globals()[name]

    def __dir__():
        return sorted({*__getattr__("__all__"), *globals()})
