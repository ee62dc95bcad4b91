"""OpenTelemetry spans, by its conventions for database clients.

The package is never imported here: a program that has set a tracer provider has imported it already.
"""

from sys import modules
from typing import Any

_API = "opentelemetry.trace"


def is_wanted() -> bool:
    """Return whether the program has set an OpenTelemetry tracer provider."""
    # get_tracer_provider() reads the environment while there is none, which would cost a `get` 1%.
    # Should the private name go, spans still work, at that cost.
    return _API in modules and getattr(modules[_API], "_TRACER_PROVIDER", True) is not None


_tracers: list[Any] = [None, None]  # the provider, and our tracer from it


def start(operation: str) -> Any:
    """Start a span for an operation. Return None if it is not being recorded."""
    if not is_wanted():
        return None
    api = modules[_API]
    if _tracers[0] is not (provider := api.get_tracer_provider()):
        _tracers[:] = provider, provider.get_tracer("rlj_om")
    attributes = {"db.system.name": "redis", "db.operation.name": operation}
    span = _tracers[1].start_span(operation, kind=api.SpanKind.CLIENT, attributes=attributes)
    return span if span.is_recording() else None


def end(span: Any, call: Any, endpoint: Any, status_code: str) -> None:
    """Give a span the attributes of a finished call, and end it."""
    attributes = {"rlj_om.round_trips": call.round_trips, "rlj_om.rows_read": call.rows_read}
    if call.model:
        span.update_name(f"{call.operation} {call.model}")
        attributes["db.collection.name"] = call.model
    if endpoint:
        attributes["db.namespace"] = str(endpoint.db)
        if endpoint.sentinel or "path" in endpoint.settings:
            attributes["server.address"] = str(endpoint)
        else:
            attributes["server.address"], attributes["server.port"] = endpoint.address
    if status_code:
        attributes["db.response.status_code"] = status_code
    if call.error:  # its message may quote a row, so it is left out
        attributes["error.type"] = call.error
        span.set_status(modules[_API].StatusCode.ERROR)
    span.set_attributes(attributes)
    span.end()
