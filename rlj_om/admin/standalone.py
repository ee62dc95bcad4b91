"""Serves the admin by itself on 127.0.0.1, behind a token, for `rlj admin`."""

import secrets
import socket
from collections.abc import Callable, Sequence
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response

from rlj_om.admin.site import mount


def standalone_app(models: Sequence[Any], tenants: Sequence[str] | None, token: str, port: int) -> Starlette:
    """Return an application that admits a browser once it has opened `/?token=...`."""
    cookie = f"rlj_admin_token_{port}"  # a browser sends a host's cookies to all its ports

    def is_token(text: str | None) -> bool:
        return secrets.compare_digest((text or "").encode(), token.encode())

    def auth(request: Request) -> bool | Response:
        if is_token(request.query_params.get("token")):
            response = RedirectResponse("/", 303)  # which takes the token out of the address bar
            response.set_cookie(cookie, token, httponly=True, samesite="lax")
            return response
        return is_token(request.cookies.get(cookie)) or PlainTextResponse(
            "Open the link that `rlj admin` printed.", 403
        )

    app = Starlette()
    mount(app, auth=auth, path="/", models=models, tenants=tenants, title="rlj admin")
    return app


def serve(models: Sequence[Any], tenants: Sequence[str] | None, port: int, announce: Callable[[str], None]) -> None:
    """Serve until interrupted. `announce` is given the link, once the port is open. Port 0 takes a free one."""
    with socket.create_server(("127.0.0.1", port)) as listener:
        port, token = listener.getsockname()[1], secrets.token_urlsafe(32)
        app = standalone_app(models, tenants, token, port)
        announce(f"http://127.0.0.1:{port}/?token={token}")
        uvicorn.Server(uvicorn.Config(app, log_level="warning", proxy_headers=False)).run([listener])
