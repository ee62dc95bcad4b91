"""Decides who gets in, refuses requests that other sites make, and applies the user's choice of tenant."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, suppress
from urllib.parse import unquote, urlsplit

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

import rlj_om
from rlj_om import current_tenant

Verdict = bool | Response | None
Auth = Callable[[Request], Verdict | Awaitable[Verdict]]

TENANT_COOKIE = "rlj_admin_tenant"
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; script-src 'self' 'unsafe-inline'; style-src 'self' 'unsafe-inline'; "
        "img-src 'self' data:; base-uri 'none'; form-action 'self'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
}


class AccessMiddleware:
    """Passes on only the requests that `auth` admits, each in its tenant's block.

    It sets `request.state.tenant`, and `request.state.tenants` to those that may be chosen, or None for all.
    """

    def __init__(self, app: ASGIApp, auth: Auth, tenants: Sequence[str] | None) -> None:
        self.app = app
        self.auth = auth
        self.tenants = tenants

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                is_static_file = "etag" in headers
                headers["Cache-Control"] = "private, max-age=3600" if is_static_file else "no-store"
            await send(message)

        request = Request(scope)
        if refusal := await self._refusal(request):
            await refusal(scope, receive, send_with_headers)
            return
        with ExitStack() as stack:
            self._enter_tenant(request, stack)
            await self.app(scope, receive, send_with_headers)

    async def _refusal(self, request: Request) -> Response | None:
        """Return the response for a request that may not go on, or None if it may."""
        if request.method not in ("GET", "HEAD") and _is_from_another_origin(request):
            return PlainTextResponse("The request came from another site.", 403)
        try:
            verdict = await run_in_threadpool(self.auth, request)
            if inspect.isawaitable(verdict):
                verdict = await verdict
        except HTTPException as error:
            return PlainTextResponse(str(error.detail), error.status_code, error.headers)
        if isinstance(verdict, Response):
            return verdict
        if not isinstance(verdict, bool | None):  # a user object may be an anonymous one, and is true all the same
            raise TypeError(f"auth must return True, False or a Response, not a {type(verdict).__name__}.")
        return None if verdict else PlainTextResponse("You may not use the admin.", 403)

    def _enter_tenant(self, request: Request, stack: ExitStack) -> None:
        """Open the block of the user's tenant. If the application has chosen one already, there is no choice."""
        fixed = current_tenant()
        allowed = [fixed] if fixed else self.tenants
        tenant = unquote(request.cookies.get(TENANT_COOKIE, ""))
        if allowed is not None and tenant not in allowed:
            tenant = allowed[0]
        if tenant:
            with suppress(rlj_om.QueryError) if allowed is None else ExitStack():  # a damaged cookie
                stack.enter_context(rlj_om.using(prefix=tenant))
        request.state.tenant, request.state.tenants = current_tenant(), allowed


def _is_from_another_origin(request: Request) -> bool:
    """Say whether the browser reports that a page of another origin made the request."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and urlsplit(origin).netloc != request.headers.get("host")


async def refuse_other_tenants_form(request: Request) -> None:
    """Refuse a form that was opened before the user chose another tenant, perhaps in another tab."""
    if (await request.form()).get("_tenant", "") != request.state.tenant:
        raise HTTPException(409, "You have changed tenant since you opened this form. Nothing was written.")
