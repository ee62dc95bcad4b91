"""Keeps a client's TLS checks in force on connections of the other kind, sync or async."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Collection, Mapping
from functools import cache
from typing import Any

import redis

from rlj_om.compat import redis_py
from rlj_om.errors import ServerError


@cache
def _defaults() -> dict[str, Any]:
    return {name: parameter.default for name, parameter in inspect.signature(redis.SSLConnection).parameters.items()}


def chosen_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the TLS settings that are not at their defaults."""
    return {
        name: value for name, value in settings.items() if name.startswith("ssl_") and value != _defaults().get(name)
    }


def checks_revocation(settings: Mapping[str, Any]) -> bool:
    """Whether the client asks for OCSP, which redis-py has only on sync connections."""
    return bool(settings.get("ssl_validate_ocsp") or settings.get("ssl_validate_ocsp_stapled"))


def refuse_lost_settings(settings: Mapping[str, Any], accepted: Collection[str]) -> None:
    """Raise if a connection that takes only the `accepted` settings would go without one that concerns TLS."""
    lost = [name for name, value in chosen_settings(settings).items() if value and name not in accepted]
    if lost := [name for name in lost if "ocsp" not in name]:
        raise ServerError(
            f"redis-py {redis.__version__} has no {', '.join(lost)} for this kind of call, sync or async. "
            "Upgrade redis-py, or make only calls of the client's own kind."
        )


def login_after_revocation_check(sync_connection: Callable[[], Any]) -> Callable[[Any], Awaitable[None]]:
    """Return a `redis_connect_func` that logs in only once a sync connection has accepted the same certificate."""

    def accepted_certificate() -> bytes:
        connection = sync_connection()
        try:
            connection.connect()
            opened: Any = redis_py.socket_of(connection)
            return bytes(opened.getpeercert(binary_form=True))
        finally:
            connection.disconnect()

    async def log_in(connection: Any) -> None:
        """Compare this connection's certificate with the one that passed the check, then log in."""
        try:
            presented = redis_py.transport_of(connection).get_extra_info("ssl_object").getpeercert(binary_form=True)
            if presented != await asyncio.to_thread(accepted_certificate):
                raise redis.ConnectionError("The server's certificate is not the one that passed the OCSP check")
        except BaseException:
            redis_py.close_now(connection)
            raise
        await connection.on_connect()

    return log_in
