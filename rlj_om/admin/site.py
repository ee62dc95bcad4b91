"""Puts the admin's pages together, and mounts them in an application."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, cast
from urllib.parse import quote

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse, Response
from starlette_admin import BaseAdmin, CustomView, flash, route
from starlette_admin.flash import get_flashed_messages

import rlj_om
from rlj_om.admin import deleting
from rlj_om.admin.access import TENANT_COOKIE, AccessMiddleware, Auth, refuse_other_tenants_form
from rlj_om.admin.counting import RowCount, count_quickly
from rlj_om.admin.tables import related_tables
from rlj_om.admin.views import ModelView

# starlette-admin signs its form token and its notices, and all of an application's processes must agree on the key.
# Nothing rests on its secrecy: the token is random and must equal a cookie, and a request's origin is checked too.
_COOKIE_SALT = "rlj_om.admin"
_SUGGESTIONS = 20


def mount(
    app: Starlette,
    *,
    auth: Auth,
    path: str = "/admin",
    models: Iterable[type[Any]] | None = None,
    tenants: Iterable[str] | None = None,
    title: str = "Admin",
) -> None:
    """Add pages for browsing and editing rows to a Starlette or FastAPI application, under `path`.

    `auth` is called with each request, and may be async. It returns True to let the request in, False to refuse it,
    or a Response to send instead, such as a redirect to a login page. Whoever gets in can change any row.

    `models` defaults to every model that is defined so far. `tenants` limits the choice of tenant, and "" in it
    stands for the tables outside any. In a request for which the application has chosen a tenant, there is no choice.
    """
    if not callable(auth):
        raise rlj_om.QueryError("auth takes a function that is given the request, and returns True to let it in.")
    allowed = None if tenants is None else list(tenants)
    if isinstance(tenants, str) or allowed == []:
        raise rlj_om.QueryError("tenants takes a list of one or more names.")
    if not path.startswith("/"):
        raise rlj_om.QueryError(f"path starts with a slash, as in '/admin'; not {path!r}.")
    site = AdminSite(title, path.rstrip("/"), rlj_om.all_models() if models is None else list(models))
    site.middlewares.insert(0, Middleware(AccessMiddleware, auth=auth, tenants=allowed))
    site.mount_to(app)
    site.app.state.site = site
    site.app.add_exception_handler(rlj_om.RljError, site.show_error)


class _Overview(CustomView):
    """The first page, which lists the models."""

    @route("")
    async def index(self, request: Request) -> Response:
        site: AdminSite = request.app.state.site
        counts: dict[ModelView, RowCount | str] = {}
        for view in site.views.values():
            try:
                counts[view] = await count_quickly(view.table.model.find())
            except rlj_om.SchemaError as error:  # one table that awaits a migration must not hide the others
                counts[view] = str(error)
        return site.page(request, "rlj/overview.html", counts=counts)


class AdminSite(BaseAdmin):
    """starlette-admin's site, with a view for each model and with pages for deleting and for choosing a tenant."""

    def __init__(self, title: str, path: str, models: Sequence[Any]) -> None:
        super().__init__(
            title=title,
            base_url=path,
            route_name=f"rlj_admin{path.replace('/', '_')}",
            templates_dir=str(Path(__file__).with_name("templates")),
            index_view=_Overview(menu_label="", route_name="index", add_to_menu=False),
            secret_key=_COOKIE_SALT,
            timezone_config=None,
        )
        self.views: dict[Any, ModelView] = {}
        tables, namesakes = related_tables(models), Counter(model.__name__ for model in set(models))
        for model in sorted(set(models), key=lambda model: (model.__name__, model.__module__)):
            table = tables[model]
            if any(field.description.secret for field in table.key_fields):  # its links would give the secret away
                continue
            key = table.name if namesakes[table.name] == 1 else f"{model.__module__}.{model.__qualname__}"
            self.views[model] = ModelView(table, key, self.views)
        for view in self.views.values():
            view.link_parents()
            self.add_view(view)

    def page(self, request: Request, template: str, status: int = 200, **context: Any) -> Response:
        """Render a template, with the notices that are waiting."""
        context["flashed_messages"] = get_flashed_messages(request)
        return self.templates.TemplateResponse(request, template, context, status)

    async def show_error(self, request: Request, error: Exception) -> Response:
        """Render one of the library's errors as a page."""
        status = 503 if isinstance(error, rlj_om.ServerError) else 400 if isinstance(error, rlj_om.QueryError) else 409
        return self.page(request, "error.html", status, exc=HTTPException(status, str(error)))

    def _view(self, request: Request) -> ModelView:
        for view in self.views.values():
            if view.key == request.path_params["key"]:
                return view
        raise HTTPException(404, "There is no such model.")

    @route("/{key}/suggest", methods=["GET"], name="suggest")
    async def suggest_rows(self, request: Request) -> Response:
        """List the first rows that match what has been typed in a foreign key's box, as keys with labels."""
        view = self._view(request)
        rows = await view.find_all(request, limit=_SUGGESTIONS, q=request.query_params.get("q"))
        return JSONResponse([(view.table.key_fields[0].format(row.pk), view.table.label(row)) for row in rows])

    async def confirm_delete(
        self, request: Request, view: ModelView, rows: Sequence[Any], notice: str = ""
    ) -> Response:
        """Render the page that says what deleting these rows will do."""
        if not rows:
            raise HTTPException(404, "There is no such row.")
        found = await deleting.consequences(view.table, rows)
        keys = [await view.get_pk_value(request, row) for row in rows]
        context = {"view": view, "rows": rows, "keys": keys, "consequences": found, "seen": json.dumps(found)}
        return self.page(request, "rlj/delete.html", 409 if notice else 200, notice=notice, **context)

    @route("/{key}/delete", methods=["GET", "POST"], name="delete")
    async def delete_rows(self, request: Request) -> Response:
        """Ask before a delete, and carry it out if its consequences are still those that the user saw."""
        view = self._view(request)
        if request.method != "POST":
            rows = await view.table.rows_named(request.query_params.getlist("pk"))
            return await self.confirm_delete(request, view, rows)
        await refuse_other_tenants_form(request)
        form = await request.form()
        rows = await view.table.rows_named(str(form.get("_keys", "")).split())
        found = await deleting.consequences(view.table, rows)
        if not rows or form.get("_consequences") != json.dumps(found):
            return await self.confirm_delete(
                request, view, rows, "Nothing was deleted, since related rows have changed."
            )
        try:
            await deleting.delete_rows(view.table, rows)
        except (ValueError, rlj_om.IntegrityError) as error:  # from a hook or a constraint
            return await self.confirm_delete(request, view, rows, str(error))
        what = view.table.label(rows[0]) if len(rows) == 1 else f"{len(rows):,} rows of {view.key}"
        flash(request, f"Deleted {what}.", "success")
        return RedirectResponse(view.url(request, "list"), 303)

    @route("/tenants", methods=["GET", "POST"], name="tenants")
    async def choose_tenant(self, request: Request) -> Response:
        """List the tenants, or switch to one. Finding them walks the server's keys, so no other page does it."""
        names = cast(list[str] | None, request.state.tenants) or ["", *await rlj_om.aall_tenants(*self.views)]
        if request.method != "POST":
            return self.page(request, "rlj/tenants.html", names=names)
        chosen = (await request.form()).get("tenant")
        if chosen not in names:
            raise HTTPException(404, "There is no such tenant.")
        home = request.url_for(f"{self.route_name}:index")
        response = RedirectResponse(home, 303)
        response.set_cookie(TENANT_COOKIE, quote(str(chosen), safe=""), path=home.path, httponly=True)
        return response
