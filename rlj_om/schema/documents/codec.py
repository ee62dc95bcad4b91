"""Converts between a table's models and the JSON documents that are stored.

A page is several documents as one text, which `document.join_page` makes, so that one call can parse them all.
"""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from decimal import Decimal
from functools import cached_property
from itertools import repeat
from operator import attrgetter
from typing import Any

import msgspec
import pydantic
from pydantic import BaseModel

from rlj_om.compat import core_schemas, pydantic_classes
from rlj_om.errors import NotLoadedError, StorageError
from rlj_om.schema.documents import projection, reasons
from rlj_om.schema.documents.invalid import invalid_row
from rlj_om.schema.documents.keys import Key
from rlj_om.schema.records import document
from rlj_om.schema.records.document import Doc, DocumentForm, dumps, texts_of
from rlj_om.schema.records.inner_models import outermost_models
from rlj_om.schema.records.options import is_stored
from rlj_om.schema.records.record import Data
from rlj_om.schema.records.table_identity import TableIdentity
from rlj_om.schema.values import kinds
from rlj_om.schema.values.types import FieldType

MAX_NESTING = 120  # RedisJSON refuses 128 levels
_LEAST_BYTES_BUILT_DIRECTLY = 2000  # in a page. For a few rows, pydantic is as quick
_PARSING_ERRORS = (msgspec.DecodeError, ValueError, OverflowError, OSError)
_STORED_AS_IS = (kinds.TEXT, kinds.BOOL, kinds.BYTES, kinds.TIME, kinds.IP, kinds.GEO)


class UnreadableDocument(ValueError):
    """A document is not a valid model. The caller knows where it came from, and says so."""

    def __init__(self, text: bytes, problem: str) -> None:
        super().__init__(problem)
        self.text = text


class Codec:
    """Reads and writes the documents of one model.

    A document's form is `exact`, or `shared` with redis-om. That one rounds some values, and keeps exact copies.
    The codec is `open` if its model allows extra members. `own` names the members that the model accounts for,
    and `fields_with_models` the fields that can hold embedded models.
    """

    adapts_rows = False  # a model reads other names or values than its rows hold
    guards_writes = False  # the model allows rows that its table does not, so `refuse_unaccepted` must see each

    def __init__(self, model: type[BaseModel], key: Key, types: dict[str, FieldType]) -> None:
        self.model = model
        self.key = key
        self.types = types
        self.names = {*types, *model.model_computed_fields}
        self.own = {*self.names, "pk", document.OURS, document.EXPIRES}  # all else is a newer model's
        self.allows_extra_fields = model.model_config.get("extra") == "allow"
        self.fields_with_models = [name for name, declared in types.items() if outermost_models(declared)]
        self._excluded = {name for name, info in model.model_fields.items() if not is_stored(info)}
        self._reading_relations: set[str] = set()  # computed fields that read a relation, and so are not stored
        self._may_be_rounded = [
            name for name, declared in types.items() if declared.kind not in _STORED_AS_IS or declared.reshaped
        ]
        self._may_be_rounded += model.model_computed_fields
        self._untyped = {name for name, declared in types.items() if declared.kind is kinds.ANY}
        self._set_origin = model._origin.__set__  # type: ignore[attr-defined]
        self._set_birth = model._birth.__set__  # type: ignore[attr-defined]
        self._parsers: dict[DocumentForm, Callable[[bytes], Any]] = {}
        self._builders: dict[DocumentForm, Callable[[bytes], list[Any]] | None] = {}

    @cached_property
    def _validate(self) -> Callable[[list[Data]], Any]:
        return core_schemas.attribute_validator(self.model).validate_python

    @cached_property
    def _dump(self) -> Callable[..., Any]:
        return core_schemas.storage_serializer(self.model, is_stored, self._reading_relations).to_python

    @cached_property
    def simple_fields(self) -> set[str]:
        """Name the stored fields that no validator can change."""
        return core_schemas.simple_fields(self.model) - self._excluded

    @cached_property
    def only_converts_types(self) -> bool:
        """Whether a model is no more than its stored fields, which reading only gives their plain types."""
        return not (self.allows_extra_fields or self._excluded) and core_schemas.only_converts_types(
            self.model, self.key.names
        )

    def stored_names(self, name: str) -> Sequence[str]:
        """Return the members that a field is written to."""
        return (name,)

    @property
    def with_factory_defaults(self) -> "Codec":
        """Return the codec for a row about to be written, which lets factories give it the values that it lacks."""
        return self

    def refuse_unaccepted(self, doc: Doc, current: Doc | None) -> None:
        """Raise SchemaError if the write gives a row something that the table's other programs could not read."""

    # Reading pages; see `document.join_page`

    def parse(self, page: bytes, form: DocumentForm) -> list[Any]:
        """Build the models of a page, from exact copies where there are any. Raise UnreadableDocument for a bad row."""
        if len(page) >= _LEAST_BYTES_BUILT_DIRECTLY:
            if form not in self._builders:
                self._builders[form] = self._direct_builder(form)
            build = self._builders[form]
            # `TEXT_COPY_MARK` shows an exact copy that is held as JSON text, which must be parsed first.
            if build and not (form == "shared" and document.TEXT_COPY_MARK in page):
                with suppress(*_PARSING_ERRORS):  # pydantic is more lenient, supplies defaults, and otherwise explains
                    return build(page)
        if form not in self._parsers:
            copied = self.types.keys() & self._may_be_rounded if form == "shared" else ()
            copies = {name: name + document.COPY for name in copied}
            self._parsers[form] = core_schemas.document_validator(self.model, self.key.names, copies).validate_json
        exact = page
        if form == "shared" and document.TEXT_COPY_MARK in page:
            exact = b",".join(map(_with_text_copies_parsed, texts_of(page)))
        try:
            models: list[Any] = self._parsers[form](b"[%b]" % exact)
        except pydantic.ValidationError as error:
            raise _unreadable_document(page, error) from None
        if self.allows_extra_fields:
            for model in models:
                extra = model.__pydantic_extra__
                for name in list(extra):
                    if name in self.own or document.is_bookkeeping(name):
                        del extra[name]
        return models

    def _direct_builder(self, form: DocumentForm) -> Callable[[bytes], list[Any]] | None:
        """Return a function that builds a page's models in half of pydantic's time, if that would only convert types.

        The function raises one of `_PARSING_ERRORS` unless each document has every field, in its usual form.
        """
        model, names = self.model, list(self.model.model_fields)
        if not self.only_converts_types:
            return None
        fields = {
            name: (self.types[name].python, self.types[name].nullable and name not in self.key.names, msgspec.NODEFAULT)
            for name in names
        }
        copied = [name for name in names if name in self._may_be_rounded and form == "shared"]
        parse_fields = projection.parser(fields, copied, shared=form == "shared")
        decimals = [(attrgetter(name), _whole_float_in(name)) for name in names if self.types[name].python is Decimal]

        def build(page: bytes) -> list[Any]:
            rows = parse_fields(page)
            for get, whole_float in decimals:
                if whole_float.search(page) or not all(map(Decimal.is_finite, filter(None, map(get, rows)))):
                    raise ValueError("pydantic would spell a Decimal otherwise, or refuse it")
            return pydantic_classes.models_with_values(model, list(map(msgspec.structs.asdict, rows)))

        return build

    def load(self, page: bytes, form: DocumentForm, birth: TableIdentity) -> list[Any]:
        """Build the models of a page, each of which remembers the document and the table that it came from."""
        models = self.parse(page, form)
        if len(models) == 1:
            self.remember(models[0], page, birth)
        else:
            self.remember_each(models, texts_of(page), birth)
        return models

    def remember_each(self, models: list[Any], texts: Iterable[bytes], birth: TableIdentity) -> None:
        """Do as `remember` does, for many models."""
        # A deque of no length only drains the iterator, so that the loop runs in C.
        deque(map(self._set_origin, models, texts), 0)
        deque(map(self._set_birth, models, repeat(birth)), 0)

    def remember(self, model: Any, text: bytes | None, birth: TableIdentity) -> None:
        """Note on a model its stored document, and the table that has it."""
        self._set_origin(model, text)
        self._set_birth(model, birth)

    def projection(self, names: set[str], form: DocumentForm) -> Callable[[bytes], list[Any]]:
        """Return a parser of pages whose rows need only have these attributes. It is quicker than building models."""
        if not (names <= self.simple_fields and all(map(str.isidentifier, names))):  # as a Struct's fields must be
            return lambda page: self.parse(page, form)
        fields = {}
        for name in sorted(names):
            info, declared = self.model.model_fields[name], self.types[name]
            required = info.is_required() or name in self.key.names
            fields[name] = (declared.python, declared.nullable, msgspec.NODEFAULT if required else info.default)
        copied = [name for name in names if name in self._may_be_rounded and form == "shared"]
        parse_fields = projection.parser(fields, copied, shared=form == "shared")

        def parse(page: bytes) -> list[Any]:
            has_text_copies = copied and document.TEXT_COPY_MARK in page
            if not has_text_copies:
                with suppress(*_PARSING_ERRORS):
                    return parse_fields(page)
            return self.parse(page, form)  # pydantic is more lenient, and otherwise explains

        return parse

    # Writing

    def values(self, model: Any) -> Data:
        """Return the attribute values that are stored."""
        state = model.__dict__
        values = state if len(state) == len(self.types) else {n: state[n] for n in self.types if n in state}
        return {**values, **model.__pydantic_extra__} if self.allows_extra_fields else values

    def check(self, values: list[Data]) -> list[Any]:
        """Validate attribute values, and return new models of them. Assigning to an attribute validates nothing."""
        try:
            models: list[Any] = self._validate(values)
        except pydantic.ValidationError as error:
            raise self._invalid_row_error(values, error) from None
        except Exception as failure:  # a validator has crashed: run them again to learn whose it is
            try:
                core_schemas.attribute_validator(self.model, per_field_errors=True).validate_python(values)
            except pydantic.ValidationError as error:
                raise self._invalid_row_error(values, error) from failure
            raise
        return models

    def _invalid_row_error(self, values: list[Data], error: pydantic.ValidationError) -> StorageError:
        """Make the error that names the first invalid row of a list, its key and its invalid fields."""
        errors = _errors_of_first_row(error)
        position = errors[0]["loc"][0]
        key = self.key.from_values(defaultdict(type(None), values[position]))  # the row may lack its key
        problems: list[Any] = [{**found, "loc": found["loc"][1:]} for found in errors]
        fields = tuple(dict.fromkeys(str(found["loc"][0]) for found in problems if found["loc"]))
        name = self.model.__name__
        message = f"{name} {key!r} is not valid: {_describe_errors(error)}"
        return invalid_row(message, name, problems, model=self.model, key=key, fields=fields)

    def encode(self, models: Sequence[Any], form: DocumentForm) -> list[Doc]:
        """Return the documents of checked models. Each is parsed again, to prove that it reads back equal."""
        try:
            docs = self._documents(self._dump(models, warnings=False), form)
            page = docs[0].text if len(docs) == 1 else document.page_of(docs)
            copies = self.parse(page, form)
        except Exception:  # the users' validators and serializers may raise anything
            return [self._encode_one_slowly(model, form) for model in models]
        is_shallow = len(page) <= 2 * MAX_NESTING or page.count(b"[") + page.count(b"{") - len(docs) < MAX_NESTING
        if is_shallow and not self.allows_extra_fields and [*map(vars, models)] == [*map(vars, copies)]:
            return docs
        for number, model in enumerate(models):
            copy, text = copies[number], docs[number].text
            # Extra members are not in `__dict__`.
            may_differ = model.__dict__ != copy.__dict__ or self.allows_extra_fields
            if (may_differ and not reasons.same(model, copy)) or (len(text) > 2 * MAX_NESTING and _too_deep(text)):
                docs[number] = self._encode_one_slowly(model, form)
        return docs

    def exact_documents(self, read: Sequence[Any]) -> list[bytes]:
        """Return the exact documents of models that are as they were read. Prove them only if user code had a part."""
        if self.allows_extra_fields or not self.simple_fields >= self.names:
            return [doc.text for doc in self.encode(read, "exact")]
        return list(map(dumps, self._dump(read, warnings=False)))

    def _documents(self, dumped: list[Data], form: DocumentForm) -> list[Doc]:
        """Turn dumped models into documents of a form."""
        docs = []
        for data in dumped:
            if form == "exact":
                stored = data
            elif self.allows_extra_fields:
                stored = document.shared_form(data, list(data), self._untyped | (data.keys() - self.types.keys()))
            else:
                stored = document.shared_form(data, self._may_be_rounded, self._untyped)
            docs.append(Doc(dumps(stored), data))
        return docs

    # The slow way, for one row that the quick way failed on: it mends what it can, and otherwise says why not.

    def _encode_one_slowly(self, model: Any, form: DocumentForm) -> Doc:
        """Encode one model step by step, or raise a StorageError that says why it cannot be stored."""
        try:
            reason = reasons.unstorable_value(model)
            if reason:
                raise self._cannot_store(model, reason)
            for name, value in self.values(model).items():
                self._check_embedded(model, value, name)
            [doc] = self._documents([self._dump_field_by_field(model)], form)
            if _too_deep(doc.text):
                raise RecursionError
        except RecursionError:
            raise self._cannot_store(
                model, f"it is nested more than {MAX_NESTING} levels deep, or holds itself"
            ) from None
        self._require_round_trip(model, doc, form)
        return doc

    def _require_round_trip(self, model: Any, doc: Doc, form: DocumentForm) -> None:
        """Raise StorageError unless the document reads back equal to the model."""
        try:
            [copy] = self.parse(doc.text, form)
        except Exception as failure:
            raise self._cannot_store(model, self._why_unreadable(doc)) from failure
        difference = reasons.difference(model, copy, "")
        if not difference:
            return
        [validated_again] = self.check([self.values(model)])
        changed_by_validator = reasons.difference(model, validated_again, "")
        if changed_by_validator:
            raise self._cannot_store(model, reasons.explain_unstable_validator(changed_by_validator))
        raise self._cannot_store(model, reasons.explain_difference(difference))

    def _check_embedded(self, row: Any, value: Any, place: str) -> None:
        """Validate and convert, in place, the embedded models in a value, since pydantic takes a model on trust."""
        for name, item in (reasons.members(value) or {}).items():
            self._check_embedded(row, item, f"{place}.{name}")
        if not isinstance(value, BaseModel):
            return
        validator = core_schemas.attribute_validator(type(value), per_field_errors=True)
        try:
            [valid] = validator.validate_python([_as_input(value)])
            [validated_again] = validator.validate_python([_as_input(valid)])
        except pydantic.ValidationError as error:
            raise self._cannot_store(row, f"{place}.{_describe_errors(error)}") from None
        changed_by_validator = reasons.difference(valid, validated_again, place)
        if changed_by_validator:
            raise self._cannot_store(row, reasons.explain_unstable_validator(changed_by_validator))
        vars(value).update(vars(valid))

    def _dump_field_by_field(self, model: Any) -> Data:
        """Dump a model one field at a time, so that an error can name its field.

        A computed field that turns out to read a relation is left out from then on.
        """
        data: Data = {}
        for name in self.model.model_computed_fields.keys() - self._reading_relations:
            try:
                getattr(model, name)
            except NotLoadedError:
                self._reading_relations.add(name)
                vars(self).pop("_dump", None)
            except Exception as failure:
                raise self._cannot_store(model, f"its computed field {name} raises {failure!r}") from failure
        for name in (*self.values(model), *self.model.model_computed_fields):
            options = {"include": {0: {name}}, "warnings": False}
            try:
                [part] = self._dump([model], **options)
                if not document.is_serializable(part):  # pydantic may know one, as for a pattern or a fraction
                    part = document.make_serializable(part, self._dump([model], mode="json", **options)[0])
            except (TypeError, ValueError) as failure:
                reason = f"{name} has no form in JSON: {failure}. Declare its type, with a serializer if need be"
                raise self._cannot_store(model, reason) from failure
            data |= part
        return data

    def _why_unreadable(self, doc: Doc) -> str:
        """Explain why the model refuses a document that was just made from it."""
        for name in self._excluded:
            if self.model.model_fields[name].is_required():
                return f"{name} is not stored, and has no default to read back as. Give it one, or stored=True"
        try:
            core_schemas.document_validator(self.model, per_field_errors=True).validate_json(dumps([doc.data]))
        except pydantic.ValidationError as error:
            return f"its stored form would be refused on reading, when validators run too: {_describe_errors(error)}"
        return "its stored form would be refused on reading, by a validator of the whole row"

    def _cannot_store(self, model: Any, problem: str) -> StorageError:
        return StorageError(f"{self.model.__name__} {self.key.of(model)!r} cannot be stored: {problem}.")


def _whole_float_in(name: str) -> re.Pattern[bytes]:
    """Return the pattern of a field that holds a number such as 100.0 or 1e22, with no exact copy after it."""
    field, copy = re.escape(name), re.escape(name + document.COPY)
    return re.compile(rf'"{field}":-?[0-9]++(?:\.0(?![0-9])|[.0-9]*+[eE]\+?[0-9]++)(?!,"{copy}")'.encode())


def _as_input(model: BaseModel) -> Any:
    """Return a model's values in the form that its validator takes."""
    if isinstance(model, pydantic.RootModel):
        return model.root
    return {name: item for name, item in model if name in type(model).model_fields or name in (model.model_extra or ())}


def _with_text_copies_parsed(text: bytes) -> bytes:
    """Return a document with each copy that is held as JSON text put in place of its rounded value."""
    return dumps(document.exact_values(text)) if document.TEXT_COPY_MARK in text else text


def _too_deep(text: bytes) -> bool:
    """Tell whether a document has more levels of lists and objects than can be stored."""
    if text.count(b"[") + text.count(b"{") <= MAX_NESTING:
        return False
    level = [document.loads(text)]
    for _ in range(MAX_NESTING):
        nested = [item.values() if isinstance(item, dict) else item for item in level]
        level = [item for items in nested for item in items if isinstance(item, dict | list)]
    return bool(level)


def _describe_error(error: Any) -> str:
    """Word one of pydantic's errors as `field: message`."""
    # The value is left out: it may be a secret.
    return f"{'.'.join(map(str, error['loc'][1:])).rstrip(document.COPY) or 'the row'}: {error['msg']}"


def _errors_of_first_row(error: pydantic.ValidationError) -> list[Any]:
    """Return the errors of the first invalid row in a list. An error's `loc` starts with its row's position."""
    errors = error.errors(include_url=False)
    return [item for item in errors if item["loc"][:1] == errors[0]["loc"][:1]]


def _describe_errors(error: pydantic.ValidationError) -> str:
    return "; ".join(map(_describe_error, _errors_of_first_row(error)))


def _unreadable_document(page: bytes, error: pydantic.ValidationError) -> UnreadableDocument:
    """Find which document of a page caused a validation error, and return the error to raise for it."""
    first = error.errors(include_url=False)[0]
    texts = texts_of(page)
    if first["loc"]:
        return UnreadableDocument(texts[int(first["loc"][0])], _describe_error(first))
    for text in texts:
        try:
            document.exact_values(text)
        except ValueError as problem:
            return UnreadableDocument(text, str(problem))
    return UnreadableDocument(texts[0], first["msg"])
