"""The ways to run an operation: for its result or as a stream, blocking or awaiting."""

from rlj_om.wire.awaiting import aiterate, arun
from rlj_om.wire.blocking import iterate, run

__all__ = ["aiterate", "arun", "iterate", "run"]
