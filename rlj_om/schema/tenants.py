"""What `using()` has chosen for one thread or task: a key prefix to put before every table's own, and a server."""

from contextvars import ContextVar
from typing import Any

from rlj_om.errors import QueryError

current: ContextVar[str] = ContextVar("rlj_om.tenant", default="")
connection: ContextVar[Any] = ContextVar("rlj_om.connection", default=None)  # None for the process's default
_LONGEST = 200


def is_valid(name: str) -> bool:
    """Tell whether a text can be a tenant's prefix."""
    # With a colon, one tenant's tables could lie among another's rows. Braces would choose a cluster slot.
    return 0 < len(name) <= _LONGEST and name.isprintable() and not set(name) & set(":{}")


def checked(name: object) -> str:
    """Return a tenant's prefix, or raise QueryError if it is not valid."""
    if isinstance(name, str) and is_valid(name):
        return name
    raise QueryError(f"A prefix is 1 to {_LONGEST} printable characters with no ':', '{{' or '}}', not {name!r:.60}.")


def prefixed(key: str, tenant: str | None = None) -> str:
    """Return a key, or the start of one, as a tenant has it: by default the current one."""
    if tenant is None:
        tenant = current.get()
    return f"{tenant}:{key.removeprefix(':')}" if tenant else key


def labelled(tenant: str, message: str) -> str:
    """Put the tenant, if there is one, before a message."""
    return f"Tenant {tenant}: {message}" if tenant else message
