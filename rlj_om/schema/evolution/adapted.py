"""The codec of a model that differs from its table: it edits documents on their way in and out."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from rlj_om.errors import SchemaError
from rlj_om.schema.documents.codec import Codec, UnreadableDocument
from rlj_om.schema.documents.unknown import with_unknown
from rlj_om.schema.evolution.fit import SchemaComparison
from rlj_om.schema.evolution.stored_fields import Convert, DeclaredField, conversion, decoder, lacks_field, objects_at
from rlj_om.schema.records import document, domains, inner_models
from rlj_om.schema.records.document import Doc, DocumentForm, join_page, texts_of
from rlj_om.schema.records.record import WRONG_TYPE_ERRORS, Data, Names, StoredField


@dataclass(frozen=True)
class _Edit:
    parent: Names  # as the model names it
    name: str
    sources: Names  # the stored names that it is read from, the first that is there
    targets: Names  # and those that it is written to
    default: str  # what stands in where a row lacks it, if the model's own default is another
    needed: bool  # a row that lacks it is refused, since its default would differ at each read
    convert: Convert | None
    made: bool  # the model has a factory for it


def _edit(field: DeclaredField, stored: StoredField, filling: bool, may_lack: bool) -> _Edit:
    name, current = field.names[-1], stored.names[-1]
    sources: Names = (current,)
    if stored.moving:
        pair = (current, stored.was[-1])
        sources = pair[::-1] if stored.moving == "copying" else pair
    lacking = may_lack and not field.required
    return _Edit(
        field.names[:-1],
        name,
        tuple(dict.fromkeys((*sources, name))),
        stored.written_as,
        default=stored.default if lacking and stored.default != field.default else "",
        needed=lacking and (field.varies or stored.varies) and not (stored.default or filling),
        convert=conversion(stored.type, field.type),
        made=field.varies,
    )


def _reads_none_as_default(field: DeclaredField, stored: StoredField, migrating: bool) -> bool:
    """Tells whether rows may hold a None that the model does not allow, and in whose place its default is to stand."""
    may_hold_none = stored.checking or stored.domain is None or stored.domain.nullable
    return may_hold_none and (migrating or stored.replaces_none) and not (field.domain.nullable or field.required)


def _may_lack_inner_values(field: DeclaredField, stored: StoredField) -> bool:
    """Tells whether the models in a dict or a union have factories, and another version of them may have written."""
    is_only_version = stored.domain and stored.domain.limits == field.domain.limits and not stored.checking
    return not is_only_version and any(map(inner_models.made_by_factories, domains.undescribed_models(field.annotated)))


def _values_outside_domain(data: Data, field: StoredField) -> set[bytes]:
    """Returns, as JSON, the values that a document has in a field and that the field's domain does not allow."""
    values = []
    for holder in objects_at(data, field.names[:-1]):
        stored = [holder[name] for name in field.written_as if name in holder]
        values += stored if stored or not field.default else [document.loads(field.default)]
    return {document.dumps(value) for value in values if field.domain and not domains.allows(field.domain, value)}


class MissingGeneratedValue(UnreadableDocument):
    """A row has no value for a field whose default is made anew each time."""

    def __init__(self, text: bytes, edit: _Edit, inside: tuple[str | int, ...] = ()) -> None:
        name = ".".join((*edit.parent, edit.name, *map(str, inside)))
        super().__init__(text, f"it is older than {name}, whose default would differ at each read")
        self.can_be_filled = edit.made or bool(inside)


class AdaptedCodec(Codec):
    """One for `filling` lets factories give rows their values. One for `migrating` also puts defaults for None."""

    def __init__(
        self, fit: SchemaComparison, form: DocumentForm, filling: bool = False, migrating: bool = False
    ) -> None:
        self._plain = fit.table.codec
        vars(self).update(vars(self._plain))
        self._fit, self._form, self._is_filling = fit, form, filling
        edits = [_edit(field, stored, filling, stored.may_lack) for field, stored in fit.pairs]
        self._renames = [edit for edit in edits if edit.sources != (edit.name,)]
        # Format 1 does not say what its rows lack.
        self._edits = [e for e in edits if e.convert or (fit.record.fields and (e.default or e.needed))]
        by_edit = dict(zip(edits, fit.pairs, strict=True))
        self._not_none = [edit for edit, pair in by_edit.items() if _reads_none_as_default(*pair, migrating)]
        self._inner = {edit: pair[0].annotated for edit, pair in by_edit.items() if _may_lack_inner_values(*pair)}
        late = [*self._not_none, *self._inner, *(edit for edit in self._edits if edit.needed and edit.made)]
        # The fields that rows may be stored without a value for, each with the model's top-level name for it.
        self.unfilled_fields = [(by_edit[edit][0].names[0], by_edit[edit][1]) for edit in late]
        self.adapts = bool(self._edits or self._renames or self._not_none or self._inner)
        self._required = [stored for stored in fit.removed if stored.required == "enforced"]
        self._restricted = [
            stored
            for field, stored in fit.pairs
            if stored.restricted and stored.domain and domains.lost_values(field.domain, stored.domain)
        ]
        self.guards_writes = bool(self._required or self._restricted)
        # Another library's writes do not tell the record what they leave out, so its rows may lack any field.
        shared = form == "shared" and fit.record.fields
        unkeyed = [(f, s) for f, s in fit.pairs if shared and (f.names[1:] or f.names[0] not in self.key.names)]
        assumed = (_edit(field, stored, filling, True) for field, stored in unkeyed if not stored.may_lack)
        self.foreign_row_edits = [replace(edit, convert=None) for edit in assumed if edit.default or edit.needed]

    @cached_property
    def filling(self) -> Codec:
        return AdaptedCodec(self._fit, self._form, filling=True)

    def refuse_unaccepted(self, doc: Doc, current: Doc | None) -> None:
        name, data, before = self.model.__name__, doc.data, current.data if current else None
        for stored in self._required:
            if lacks_field(data, stored) and not (before and lacks_field(before, stored)):
                raise SchemaError(
                    f"{name} lacks {stored}, and the programs that require it could not read this row. Once none of "
                    "them is running, call rlj_om.migrate(drop=True). Update this program if its models are older."
                )
        for stored in self._restricted:
            held = _values_outside_domain(before, stored) if before else set()  # a rewrite may be yet to reach the row
            if not _values_outside_domain(data, stored) <= held:
                raise SchemaError(
                    f"A migration has taken this value of {name}.{stored} out of use. To allow it again, run "
                    "rlj_om.migrate(). Update this program if its models are the older ones."
                )

    def lacks_values(self, text: bytes) -> bool:
        """Tells whether the model would read a value in the row that is not stored there yet."""
        try:
            adapted = self._adapted(text)
            return self._without_refused_nones(adapted, text) != adapted
        except MissingGeneratedValue as error:
            return error.can_be_filled

    def with_values_from(self, earlier: Doc, later: Doc) -> Data:
        """Returns a row's earlier version, with the values that it lacked and that its later version was given."""
        data, given = (self.rename(document.exact_values(doc.text)) for doc in (earlier, later))
        for edit in (*self.foreign_row_edits, *self._edits, *self._not_none):
            for holder, source in zip(objects_at(data, edit.parent), objects_at(given, edit.parent), strict=False):
                is_missing = holder.get(edit.name) is None if edit in self._not_none else edit.name not in holder
                if is_missing and edit.made and edit.name in source:
                    holder[edit.name] = source[edit.name]
        for edit, declared in self._inner.items():
            for holder, source in zip(objects_at(data, edit.parent), objects_at(given, edit.parent), strict=False):
                inner_models.copy_factory_values(holder.get(edit.name), source.get(edit.name), declared)
        return self._stored(data).data

    def rename(self, data: Data) -> Data:
        """Gives a stored row's values the model's names, in place."""
        for edit in self._renames:
            for holder in objects_at(data, edit.parent):
                if found := [holder.pop(name) for name in edit.sources if name in holder]:
                    holder[edit.name] = found[0]
        return data

    def stored_names(self, name: str) -> Sequence[str]:
        return next((edit.targets for edit in self._renames if name in edit.sources and not edit.parent), (name,))

    def _complete(self, data: Data, text: bytes, edits: list[_Edit]) -> bool:
        """Gives the values the model's types and the table's defaults. Returns whether anything changed."""
        changed = False
        for edit in edits:
            for holder in objects_at(data, edit.parent):
                if edit.name not in holder:
                    if edit.needed:
                        raise MissingGeneratedValue(text, edit)
                    if not edit.default:
                        continue
                    holder[edit.name], changed = document.loads(edit.default), True
                if edit.convert:
                    with suppress(*WRONG_TYPE_ERRORS):  # the model will say what is wrong with it
                        holder[edit.name], changed = edit.convert(holder[edit.name]), True
        for edit, declared in () if self._is_filling else self._inner.items():
            for holder in objects_at(data, edit.parent):
                if place := next(inner_models.missing_factory_values(holder.get(edit.name), declared), None):
                    raise MissingGeneratedValue(text, edit, place)
        return changed

    def _adapted(self, text: bytes) -> bytes:
        edits = self._edits if document.OURS_MARK in text else [*self.foreign_row_edits, *self._edits]
        if not (edits or self._renames or self._inner):
            return text
        try:
            data = document.exact_values(text)
        except ValueError:
            return text
        return document.dumps(data) if self._complete(self.rename(data), text, edits) or self._renames else text

    def _without_refused_nones(self, adapted: bytes, stored: bytes) -> bytes:
        """Removes each None that a default is to replace, unless a validator of the model's deals with it."""
        data = Doc(adapted).data if self._not_none else {}
        found = [(e, h) for e in self._not_none for h in objects_at(data, e.parent) if h.get(e.name, ...) is None]
        if not found:
            return adapted
        with suppress(UnreadableDocument):
            self._plain.parse(adapted, self._form)
            return adapted
        for edit, holder in found:
            if edit.made and not self._is_filling:
                raise MissingGeneratedValue(stored, edit)
            del holder[edit.name]
        return document.dumps(data)

    def _page(self, page: bytes) -> bytes:
        due = self.adapts or (self.foreign_row_edits and page.count(document.OURS_MARK) < len(texts_of(page)))
        if not due:
            return page
        return join_page([self._without_refused_nones(self._adapted(text), text) for text in texts_of(page)])

    def parse(self, page: bytes, form: DocumentForm) -> list[Any]:
        return self._plain.parse(self._page(page), form)

    def projection(self, names: set[str], form: DocumentForm) -> Callable[[bytes], list[Any]]:
        parse = self._plain.projection(names, form)
        edits = (*self._edits, *self._renames, *self._not_none, *self._inner, *self.foreign_row_edits)
        edited = ((*edit.parent, edit.name)[0] for edit in edits)
        return parse if names <= self._simple and names.isdisjoint(edited) else lambda page: parse(self._page(page))

    def encode(self, models: Sequence[Any], form: DocumentForm) -> list[Doc]:
        docs = self._plain.encode(models, form)
        return [self._stored(dict(doc.data)) for doc in docs] if self._renames else docs

    def with_unknown(self, new: Doc, old: Doc) -> Doc:
        if not (self._renames and old.data):
            return with_unknown(self._plain, new, old)
        new, old = (
            document.document_in_form(self.rename(document.exact_values(d.text)), self._form) for d in (new, old)
        )
        merged = document.exact_values(with_unknown(self._plain, new, old).text)
        return self._stored(self._decode(merged) if self._form == "shared" else merged)

    @cached_property
    def _decode(self) -> Callable[[Data], Data]:
        """Gives values under the model's names their types again, since RediSearch must find a time as a number."""
        model_names: dict[Names, Names] = {(): ()}
        fields = []
        for stored in self._fit.fields:
            field = self._fit.declared.get(stored.names)
            own = field.names if field else (*model_names.get(stored.names[:-1], ()), stored.names[-1])
            model_names[stored.names] = own
            fields.append(StoredField(own, (field or stored).type, custom=(field or stored).custom))
        return decoder(tuple(fields))

    def _stored(self, data: Data) -> Doc:
        for edit in reversed(self._renames):
            for holder in objects_at(data, edit.parent):
                if edit.name in holder:
                    holder.update(dict.fromkeys(edit.targets, holder.pop(edit.name)))
        return document.document_in_form(data, self._form)


def codec_for(fit: SchemaComparison, form: DocumentForm) -> Codec:
    """The model's own codec, unless the model differs from its table, or other libraries' rows may."""
    adapted = AdaptedCodec(fit, form)
    return adapted if adapted.adapts or adapted.foreign_row_edits or adapted.guards_writes else fit.table.codec
