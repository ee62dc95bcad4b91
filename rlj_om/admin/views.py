"""Adapts a model to starlette-admin's list, detail, create and edit pages."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from starlette.datastructures import FormData
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette_admin import BaseField, BaseModelView, RequestAction, action, link_row_action
from starlette_admin.actions import ActionSelection
from starlette_admin.exceptions import ActionFailed
from starlette_admin.filters import FilterGroup

from rlj_om import ForeignKeyDescription
from rlj_om.admin import filters, forms
from rlj_om.admin.access import refuse_other_tenants_form
from rlj_om.admin.counting import USUAL_BOUND, count_quickly, prepare_counts
from rlj_om.admin.listing import Listing, plan_listing
from rlj_om.admin.tables import AdminTable
from rlj_om.admin.values import FieldText

_LONGEST_CELL = 200  # characters of a value in a list


class Hyperlink(NamedTuple):
    """Text on a page, with the address that it leads to, if any."""

    text: str
    url: str = ""


@dataclass(kw_only=True)
class TextField(BaseField):
    """A field that starlette-admin sees as text. The model alone judges what a form sends."""

    text: FieldText
    parent_view: "ModelView | None" = None  # of the rows that it refers to, if it is a whole foreign key
    list_template: str = "rlj/cell.html"
    detail_template: str = "rlj/value.html"
    form_template: str = "rlj/input.html"

    async def parse_form_data(self, request: Request, form_data: FormData) -> str | None:
        sent = form_data.get(self.id)
        return sent if isinstance(sent, str) else None

    async def validate(self, request: Request, value: Any, form_values: dict[str, Any]) -> None:
        """Leave validation to the model."""

    async def get_create_default(self, request: Request) -> Any:
        return self.text.info.default if forms.initial_text(self.text) else None

    async def parse_obj(self, request: Request, obj: Any) -> Any:
        return None if self.text.description.secret else getattr(obj, self.name)

    async def serialize_value(self, request: Request, value: Any) -> str | Hyperlink:
        text = self.text.format(value)
        if request.state.action.is_form():
            return text
        if request.state.action != RequestAction.DETAIL and len(text) > _LONGEST_CELL:
            text = text[:_LONGEST_CELL] + "…"
        return Hyperlink(text, self.parent_view.row_url(request, [value]) if self.parent_view else "")


def _admin_field(table: AdminTable, text: FieldText) -> TextField:
    """Return the field for starlette-admin. A secret is only in the forms, where it can be set but not seen."""
    description, is_key = text.description, text in table.key_fields
    field = TextField(
        name=text.name,
        label=text.name,
        text=text,
        help_text=text.info.description,
        required=text.info.is_required() and not description.nullable,
        filters=filters.filters_for(text),
        exclude_from_list=description.secret,
        exclude_from_detail=description.secret,
        exclude_from_create=description.automatic and not is_key,
        exclude_from_edit=description.automatic or is_key or bool(text.info.frozen),
    )
    field.id = f"field-{text.name}"  # so that no field takes the name of one of the form's own
    return field


class ModelView(BaseModelView):
    """The pages of one model. `views` has those of all the models in the admin."""

    pk_attr = "_key"
    page_size = 25
    action_select_all_limit = USUAL_BOUND - 1  # so that a count that was cut short exceeds it
    exporters = importers = ()
    actions = ["delete"]
    list_template = "rlj/list.html"
    detail_template = "rlj/detail.html"
    create_template = edit_template = "rlj/form.html"

    def __init__(self, table: AdminTable, key: str, views: dict[Any, "ModelView"]) -> None:
        self.table, self.views = table, views
        self.key = self.menu_label = self.display_name = key
        self.text_fields = {name: _admin_field(table, text) for name, text in table.fields.items()}
        self.fields = list(self.text_fields.values())
        self.sortable_fields = self.searchable_fields = [text.name for text in table.shown if text.is_comparable]
        self.unindexed = [name for name in self.sortable_fields if not table.fields[name].description.indexed]
        super().__init__()

    def link_parents(self) -> None:
        """Make each foreign key of one field lead to its parent's pages, once all the views exist."""
        for foreign_key in self._shown_foreign_keys():
            if len(foreign_key.fields) == 1:
                self.text_fields[foreign_key.fields[0]].parent_view = self.views[foreign_key.parent]

    def _shown_foreign_keys(self) -> list[ForeignKeyDescription]:
        return [
            key
            for key in self.table.description.foreign_keys
            if key.parent in self.views and all(self.table.fields[name].is_comparable for name in key.fields)
        ]

    def can_export(self, request: Request) -> bool:
        return False

    def can_import(self, request: Request) -> bool:
        return False

    # Naming rows

    def url(self, request: Request, page: str, **parameters: str) -> str:
        """Return the address of one of this model's pages."""
        address = request.url_for(f"{request.app.state.ROUTE_NAME}:{page}", key=self.key)
        return str(address.include_query_params(**parameters))

    def row_url(self, request: Request, key_values: Sequence[Any]) -> str:
        """Return the address of the row whose key has these values."""
        return self.url(request, "detail", pk=self.table.key_text(key_values))

    async def get_pk_value(self, request: Request, obj: Any) -> str:
        return self.table.key_text(self.table.key_values(obj))

    async def repr(self, obj: Any, request: Request) -> str:
        return self.table.label(obj)

    # Reading

    async def listing(
        self, request: Request, text: str | None, sorts: Sequence[tuple[str, str]] | None, chosen: FilterGroup | None
    ) -> Listing:
        """Return the request's listing, which its rows, its count and its notices share."""
        if not hasattr(request.state, "listing"):
            may_scan = "scan" in request.query_params or request.method == "POST"
            try:
                request.state.listing = await plan_listing(
                    self.table, (text or "").strip(), sorts or (), chosen or FilterGroup(), may_scan
                )
            except ValueError as error:
                raise HTTPException(400, str(error)) from None
        listing: Listing = request.state.listing
        return listing

    async def find_all(
        self,
        request: Request,
        skip: int = 0,
        limit: int = 100,
        q: str | None = None,
        sorts: Sequence[tuple[str, str]] | None = None,
        filters: FilterGroup | None = None,
    ) -> Sequence[Any]:
        listing = await self.listing(request, q, sorts, filters)
        if not (await listing.count()).is_exact:
            prepare_counts(self.table.model)
        return await listing.page(skip, self.action_select_all_limit if limit < 0 else limit)

    async def count(self, request: Request, q: str | None = None, filters: FilterGroup | None = None) -> int:
        listing = await self.listing(request, q, None, filters)
        return (await listing.count()).number

    async def find_by_pks(self, request: Request, pks: list[Any]) -> Sequence[Any]:
        return await self.table.rows_named(pks)

    async def find_by_pk(self, request: Request, pk: Any) -> Any:
        row = next(iter(await self.table.rows_named([pk or ""])), None)
        if row is not None and request.state.action == RequestAction.DETAIL:
            request.state.parents = await self._parents(request, row)
            request.state.children = await self._children(request, row)
        return row

    async def _parents(self, request: Request, row: Any) -> list[tuple[str, Hyperlink]]:
        """Return a link to each row that this one refers to, with the names of the fields that do so."""
        links = []
        for foreign_key in self._shown_foreign_keys():
            view, values = self.views[foreign_key.parent], [getattr(row, name) for name in foreign_key.fields]
            if None not in values:
                for parent in await view.table.rows_named([view.table.key_text(values)]):
                    link = Hyperlink(view.table.label(parent), view.row_url(request, values))
                    links.append((", ".join(foreign_key.fields), link))
        return links

    async def _children(self, request: Request, row: Any) -> list[tuple[str, Hyperlink]]:
        """Return a link to each list of the rows that refer to this one, with its length."""
        links, key = [], self.table.key_values(row)
        for child, foreign_key in self.table.children:
            view = self.views.get(child.model)
            if view and foreign_key in view._shown_foreign_keys():
                values = dict(zip(foreign_key.fields, key, strict=True))
                count = await count_quickly(child.model.find(*(child.column(name) == values[name] for name in values)))
                texts = {name: child.fields[name].format(value) for name, value in values.items()}
                url = view.url(request, "list", filter=filters.equality_filter(texts))
                links.append((", ".join(values), Hyperlink(f"{view.key} ({count})", url)))
        return links

    # Writing

    async def create(self, request: Request, data: dict[str, Any]) -> Any:
        await refuse_other_tenants_form(request)
        return await forms.create_row(self.table, data)

    async def edit(self, request: Request, pk: Any, data: dict[str, Any]) -> Any:
        await refuse_other_tenants_form(request)
        # A form that comes back with errors keeps its version, so that it still cannot overwrite a newer row.
        request.state.version = version = str((await request.form()).get("_version", ""))
        row = await self.find_by_pk(request, pk)
        if row is None:
            raise HTTPException(404, "The row has been deleted.")
        return await forms.edit_row(self.table, row, data, version)

    async def delete(self, request: Request, pks: list[Any]) -> int | None:
        """Refuse, since only the page that shows a delete's consequences may carry it out."""
        raise ActionFailed("Use the delete page.")

    @link_row_action(
        name="delete", text="Delete", icon_class="default_actions.delete", action_btn_class="action.row_item_delete"
    )
    def row_action_3_delete(self, request: Request, pk: Any) -> str:
        return self.url(request, "delete", pk=pk)

    @action(name="delete", text="Delete", custom_response=True)
    async def delete_action(self, request: Request, selection: ActionSelection) -> Response:
        page: Response = await request.app.state.site.confirm_delete(request, self, await selection.rows())
        return page

    async def handle_action(self, request: Request, selection: ActionSelection, name: str) -> Response | None:
        """Run an action on the selected rows. The browser shows the answer, so a refusal is a page and not JSON."""
        try:
            return await super().handle_action(request, selection, name)
        except ActionFailed as error:
            raise HTTPException(400, str(error.msg)) from None

    async def handle_row_action(self, request: Request, pk: Any, name: str) -> Response | None:
        """Refuse, since each action on one row is a link to a page."""
        raise ActionFailed("There is no such action.")
