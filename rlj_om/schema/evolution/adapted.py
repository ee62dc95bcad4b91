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
from rlj_om.schema.evolution.recorded_fields import replaced_inner_defaults
from rlj_om.schema.evolution.stored_fields import Convert, DeclaredField, conversion, decoder, lacks_field, objects_at
from rlj_om.schema.records import document, domains, inner_models
from rlj_om.schema.records.document import Doc, DocumentForm, join_page, texts_of
from rlj_om.schema.records.record import WRONG_TYPE_ERRORS, Data, Names, StoredField
from rlj_om.schema.values.types import FieldType


@dataclass(frozen=True)
class _FieldEdit:
    """How one field of a document is changed between its stored form and what the model expects."""

    parent: Names  # as the model names it
    name: str
    sources: Names  # the stored names that it is read from, the first that is there
    targets: Names  # and those that it is written to
    default: str  # what stands in where a row lacks it, if the model's own default is another
    must_be_stored: bool  # a row that lacks it is refused, since its default would differ at each read
    convert: Convert | None  # from the stored type to the model's
    has_factory: bool  # in the model

    @property
    def handles_missing_value(self) -> bool:
        return bool(self.default or self.must_be_stored)


def _edit_for(field: DeclaredField, stored: StoredField, filling: bool, may_lack: bool) -> _FieldEdit:
    """Work out how one stored field is edited for the model. `may_lack` is whether rows may be without it."""
    model_name, stored_name = field.names[-1], stored.names[-1]
    sources: Names
    # During a renaming, the last of `earlier_names` is the old name.
    if stored.rename_stage == "copying":  # not every row has the new name yet, so the old one is trusted first
        sources = (stored.earlier_names[-1], stored_name)
    elif stored.rename_stage:
        sources = (stored_name, stored.earlier_names[-1])
    else:
        sources = (stored_name,)
    needs_default = may_lack and not field.required
    has_factory = field.has_default_factory or stored.has_default_factory
    return _FieldEdit(
        parent=field.names[:-1],
        name=model_name,
        sources=tuple(dict.fromkeys((*sources, model_name))),
        targets=stored.written_as,
        default=stored.default if needs_default and stored.default != field.default else "",
        must_be_stored=needs_default and has_factory and not (stored.default or filling),
        convert=conversion(stored.type, field.type),
        has_factory=field.has_default_factory,
    )


def _reads_none_as_default(field: DeclaredField, stored: StoredField, migrating: bool) -> bool:
    """Tell whether rows may hold a None that the model does not allow, and in whose place its default is to stand."""
    # A `domain` is the set of values that a field allows. It says nothing of the rows while a migration is still
    # `is_being_checked` them. `replaces_none` records a migration's decision that the default stands in for None.
    may_hold_none = stored.is_being_checked or stored.domain is None or stored.domain.nullable
    return may_hold_none and (migrating or stored.replaces_none) and not (field.domain.nullable or field.required)


def _may_lack_inner_values(field: DeclaredField, stored: StoredField) -> bool:
    """Tell whether the models in a dict or a union have factories, and another version of them may have written."""
    is_only_version = stored.domain and stored.domain.limits == field.domain.limits and not stored.is_being_checked
    return not is_only_version and any(map(inner_models.made_by_factories, domains.undescribed_models(field.annotated)))


def _values_outside_domain(data: Data, field: StoredField) -> set[bytes]:
    """Return, as JSON, the values that a document has in a field and that the field's domain does not allow."""
    values = []
    for holder in objects_at(data, field.names[:-1]):
        stored = [holder[name] for name in field.written_as if name in holder]
        if stored:
            values += stored
        elif field.default:
            values.append(document.loads(field.default))
    return {document.dumps(value) for value in values if field.domain and not domains.allows(field.domain, value)}


def _is_narrower_than_model(stored: StoredField, field: DeclaredField) -> bool:
    """Tell whether a migration has taken values out of use that the model still allows."""
    return bool(stored.was_narrowed_by_migration and stored.domain and domains.lost_values(field.domain, stored.domain))


class MissingGeneratedValue(UnreadableDocument):
    """A row has no value for a field whose default is made anew each time."""

    def __init__(self, text: bytes, edit: _FieldEdit, inside: tuple[str | int, ...] = ()) -> None:
        name = ".".join((*edit.parent, edit.name, *map(str, inside)))
        super().__init__(text, f"it is older than {name}, whose default would differ at each read")
        self.can_be_filled = edit.has_factory or bool(inside)


class AdaptedCodec(Codec):
    """A codec that renames, converts and fills in fields, around the model's own codec.

    One for `filling` lets factories give rows their values. One for `migrating` also puts defaults in place of None.
    """

    def __init__(
        self, comparison: SchemaComparison, form: DocumentForm, filling: bool = False, migrating: bool = False
    ) -> None:
        self._model_codec = comparison.table.codec
        vars(self).update(vars(self._model_codec))
        self._comparison, self._form, self._is_filling = comparison, form, filling

        self._renames: list[_FieldEdit] = []
        self._edits: list[_FieldEdit] = []  # those that convert a value, or deal with a missing one
        self._none_to_default: list[_FieldEdit] = []
        # The models in their dicts or unions have factories.
        self._with_inner_factories: dict[_FieldEdit, FieldType] = {}
        # The models in their dicts or unions have other defaults than the table's, which are given here.
        self._with_inner_defaults: dict[_FieldEdit, tuple[FieldType, dict[str, str]]] = {}
        pairs = {
            _edit_for(field, stored, filling, stored.may_lack): (field, stored)
            for field, stored in comparison.field_pairs
        }
        knows_what_rows_lack = bool(comparison.record.fields)  # a record of format 1 does not
        for edit, (field, stored) in pairs.items():
            if edit.sources != (edit.name,):
                self._renames.append(edit)
            if edit.convert or (knows_what_rows_lack and edit.handles_missing_value):
                self._edits.append(edit)
            if _reads_none_as_default(field, stored, migrating):
                self._none_to_default.append(edit)
            if _may_lack_inner_values(field, stored):
                self._with_inner_factories[edit] = field.annotated
            if defaults := replaced_inner_defaults(field, stored):
                self._with_inner_defaults[edit] = field.annotated, defaults
        self._edits_inner_models = bool(self._with_inner_factories or self._with_inner_defaults)
        self.adapts_rows = bool(self._edits or self._renames or self._none_to_default or self._edits_inner_models)

        # The fields that rows may be stored without a value for, each with the model's top-level name for it.
        left_to_factories = [edit for edit in self._edits if edit.must_be_stored and edit.has_factory]
        unfilled = [pairs[edit] for edit in (*self._none_to_default, *self._with_inner_factories, *left_to_factories)]
        self.unfilled_fields = [(field.names[0], stored) for field, stored in unfilled]

        self._required = [stored for stored in comparison.removed if stored.required == "enforced"]
        self._restricted = [
            stored for field, stored in comparison.field_pairs if _is_narrower_than_model(stored, field)
        ]
        self.guards_writes = bool(self._required or self._restricted)
        self.foreign_row_edits = self._edits_for_foreign_rows() if form == "shared" and knows_what_rows_lack else []

    def _edits_for_foreign_rows(self) -> list[_FieldEdit]:
        """List the further edits for a row that another library wrote.

        Its writes do not tell the record what they leave out, so such a row may lack any field but its key.
        """
        edits = []
        for field, stored in self._comparison.field_pairs:
            is_key = len(field.names) == 1 and field.names[0] in self.key.names
            if is_key or stored.may_lack:
                continue
            edit = _edit_for(field, stored, self._is_filling, may_lack=True)
            if edit.handles_missing_value:
                edits.append(replace(edit, convert=None))
        return edits

    @cached_property
    def with_factory_defaults(self) -> Codec:
        """The variant of this codec in which default factories give rows the values that they lack."""
        return AdaptedCodec(self._comparison, self._form, filling=True)

    def refuse_unaccepted(self, doc: Doc, current: Doc | None) -> None:
        """Raise SchemaError if a write drops a field that others require, or adds a value that is out of use."""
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
        """Tell whether the model would read a value in the row that is not stored there yet."""
        try:
            adapted = self._adapted(text)
            return self._without_refused_nones(adapted, text) != adapted
        except MissingGeneratedValue as error:
            return error.can_be_filled

    def with_values_from(self, earlier: Doc, later: Doc) -> Data:
        """Return a row's earlier version, with the values that it lacked and that its later version was given."""
        data, given = (self.rename(document.exact_values(doc.text)) for doc in (earlier, later))
        for edit in (*self.foreign_row_edits, *self._edits, *self._none_to_default):
            for holder, source in zip(objects_at(data, edit.parent), objects_at(given, edit.parent), strict=False):
                is_missing = holder.get(edit.name) is None if edit in self._none_to_default else edit.name not in holder
                if is_missing and edit.has_factory and edit.name in source:
                    holder[edit.name] = source[edit.name]
        for edit, declared in self._with_inner_factories.items():
            for holder, source in zip(objects_at(data, edit.parent), objects_at(given, edit.parent), strict=False):
                inner_models.copy_factory_values(holder.get(edit.name), source.get(edit.name), declared)
        return self._to_stored_document(data).data

    def rename(self, data: Data) -> Data:
        """Give a stored row's values the model's names, in place."""
        for edit in self._renames:
            for holder in objects_at(data, edit.parent):
                values = [holder.pop(name) for name in edit.sources if name in holder]
                if values:
                    holder[edit.name] = values[0]
        return data

    def stored_names(self, name: str) -> Sequence[str]:
        """Name the members that a top-level field is written to. While it is being renamed, there are two."""
        return next((edit.targets for edit in self._renames if name in edit.sources and not edit.parent), (name,))

    def _apply_edits(self, data: Data, text: bytes, edits: list[_FieldEdit]) -> bool:
        """Give the values the model's types and the table's defaults, in place. Return whether anything changed."""
        changed = False
        for edit in edits:
            for holder in objects_at(data, edit.parent):
                if edit.name not in holder:
                    if edit.must_be_stored:
                        raise MissingGeneratedValue(text, edit)
                    if not edit.default:
                        continue
                    holder[edit.name] = document.loads(edit.default)
                    changed = True
                if edit.convert:
                    with suppress(*WRONG_TYPE_ERRORS):  # the model will say what is wrong with it
                        holder[edit.name] = edit.convert(holder[edit.name])
                        changed = True
        return changed

    def give_inner_defaults(self, data: Data) -> bool:
        """Give the models in dicts and unions the table's defaults, in place. Return whether anything changed."""
        changed = False
        for edit, (declared, defaults) in self._with_inner_defaults.items():
            for holder in objects_at(data, edit.parent):
                changed |= inner_models.give_defaults(holder.get(edit.name), declared, defaults)
        return changed

    def _require_inner_values(self, data: Data, text: bytes) -> None:
        """Raise MissingGeneratedValue if a model in a dict or a union lacks a value that a factory would make."""
        for edit, declared in self._with_inner_factories.items():
            for holder in objects_at(data, edit.parent):
                place = next(inner_models.missing_factory_values(holder.get(edit.name), declared), None)
                if place:
                    raise MissingGeneratedValue(text, edit, place)

    def _adapted(self, text: bytes) -> bytes:
        """Return a stored document with the model's names and types, and the table's defaults."""
        is_written_by_us = document.OURS_MARK in text
        edits = self._edits if is_written_by_us else [*self.foreign_row_edits, *self._edits]
        if not (edits or self._renames or self._edits_inner_models):
            return text
        try:
            data = document.exact_values(text)
        except ValueError:  # parsing it will report the damage
            return text
        changed = self._apply_edits(self.rename(data), text, edits)
        changed |= self.give_inner_defaults(data)
        if not self._is_filling:
            self._require_inner_values(data, text)
        return document.dumps(data) if changed or self._renames else text

    def _without_refused_nones(self, adapted: bytes, stored: bytes) -> bytes:
        """Remove each None that a default is to replace, unless a validator of the model's deals with it."""
        if not self._none_to_default:
            return adapted
        data = Doc(adapted).data
        nones = [
            (edit, holder)
            for edit in self._none_to_default
            for holder in objects_at(data, edit.parent)
            if edit.name in holder and holder[edit.name] is None
        ]
        if not nones:
            return adapted
        with suppress(UnreadableDocument):
            self._model_codec.parse(adapted, self._form)
            return adapted
        for edit, holder in nones:
            if edit.has_factory and not self._is_filling:
                raise MissingGeneratedValue(stored, edit)
            del holder[edit.name]
        return document.dumps(data)

    def _adapted_page(self, page: bytes) -> bytes:
        """Return a page of documents as the model's own codec can parse it."""
        if not self.adapts_rows:
            has_foreign_rows = self.foreign_row_edits and page.count(document.OURS_MARK) < len(texts_of(page))
            if not has_foreign_rows:
                return page
        return join_page([self._without_refused_nones(self._adapted(text), text) for text in texts_of(page)])

    def parse(self, page: bytes, form: DocumentForm) -> list[Any]:
        """Return the models for a page of stored documents, edited to the model's names, types and defaults."""
        return self._model_codec.parse(self._adapted_page(page), form)

    def projection(self, names: set[str], form: DocumentForm) -> Callable[[bytes], list[Any]]:
        """Return a parser of just these attributes. It edits the documents only if that could affect one of them."""
        edits = (
            *self._edits,
            *self._renames,
            *self._none_to_default,
            *self._with_inner_factories,
            *self._with_inner_defaults,
            *self.foreign_row_edits,
        )
        edited_fields = {edit.parent[0] if edit.parent else edit.name for edit in edits}
        if names <= self.simple_fields and names.isdisjoint(edited_fields):
            return super().projection(names, form)  # where that falls back on whole models, `self.parse` edits them
        parse = self._model_codec.projection(names, form)
        return lambda page: parse(self._adapted_page(page))

    def encode(self, models: Sequence[Any], form: DocumentForm) -> list[Doc]:
        """Return the documents of checked models, under the table's names for their fields."""
        docs = self._model_codec.encode(models, form)
        return [self._to_stored_document(dict(doc.data)) for doc in docs] if self._renames else docs

    def with_unknown(self, new: Doc, old: Doc) -> Doc:
        """Return the new document with the old one's members that the model lacks, allowing for renamed fields."""
        if not (self._renames and old.data):
            return with_unknown(self._model_codec, new, old)
        new, old = (
            document.document_in_form(self.rename(document.exact_values(d.text)), self._form) for d in (new, old)
        )
        # The "shared" form is the one that redis-om reads too, which the search backend stores.
        merged = document.exact_values(with_unknown(self._model_codec, new, old).text)
        return self._to_stored_document(self._restore_types(merged) if self._form == "shared" else merged)

    @cached_property
    def _restore_types(self) -> Callable[[Data], Data]:
        """Return a function that gives JSON values their types again, since RediSearch must find a time as a number."""
        model_names: dict[Names, Names] = {(): ()}
        fields = []
        for stored in self._comparison.fields:
            field = self._comparison.declared.get(stored.names)
            own = field.names if field else (*model_names.get(stored.names[:-1], ()), stored.names[-1])
            model_names[stored.names] = own
            fields.append(
                StoredField(own, (field or stored).type, has_custom_serializer=(field or stored).has_custom_serializer)
            )
        return decoder(tuple(fields))

    def _to_stored_document(self, data: Data) -> Doc:
        """Give values the table's names, in place, and return their document."""
        for edit in reversed(self._renames):
            for holder in objects_at(data, edit.parent):
                if edit.name in holder:
                    holder.update(dict.fromkeys(edit.targets, holder.pop(edit.name)))
        return document.document_in_form(data, self._form)


def codec_for(comparison: SchemaComparison, form: DocumentForm) -> Codec:
    """Return the model's own codec, unless the model differs from its table, or other libraries' rows may."""
    adapted = AdaptedCodec(comparison, form)
    return (
        adapted if adapted.adapts_rows or adapted.foreign_row_edits or adapted.guards_writes else comparison.table.codec
    )
