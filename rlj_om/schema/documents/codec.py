"""Between a table's models and its documents."""

from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import repeat
from typing import Any

import msgspec
import pydantic
from pydantic import BaseModel

from rlj_om.compat import core_schemas
from rlj_om.errors import NotLoadedError, StorageError
from rlj_om.schema.documents import projection, reasons
from rlj_om.schema.documents.invalid import invalid_row
from rlj_om.schema.documents.keys import Key
from rlj_om.schema.records import document
from rlj_om.schema.records.document import Doc, DocumentForm, dumps, texts_of
from rlj_om.schema.records.inner_models import outermost_models
from rlj_om.schema.records.options import is_stored
from rlj_om.schema.records.record import Data
from rlj_om.schema.values import kinds
from rlj_om.schema.values.types import FieldType

MAX_NESTING = 120  # RedisJSON refuses 128 levels
_STORED_AS_IS = (kinds.TEXT, kinds.BOOL, kinds.BYTES, kinds.TIME, kinds.IP, kinds.GEO)


class UnreadableDocument(ValueError):
    """A document is not a valid model. The caller knows where it came from, and says so."""

    def __init__(self, text: bytes, problem: str) -> None:
        super().__init__(problem)
        self.text = text


class Codec:
    adapts = False  # a model reads other names or values than its rows hold
    guards_writes = False  # the model allows rows that its table does not, so `refuse_unaccepted` must see each

    def __init__(self, model: type[BaseModel], key: Key, types: dict[str, FieldType]) -> None:
        self.model = model
        self.key = key
        self.types = types
        self.names = {*types, *model.model_computed_fields}
        self.own = {*self.names, "pk", document.OURS, document.EXPIRES}  # all else is a newer model's
        self.open = model.model_config.get("extra") == "allow"
        self.embedding = [name for name, declared in types.items() if outermost_models(declared)]
        self._excluded = {name for name, info in model.model_fields.items() if not is_stored(info)}
        self._relational: set[str] = set()  # computed fields that read a relation, and so are not stored
        self._roundable = [name for name, t in types.items() if t.kind not in _STORED_AS_IS or t.reshaped]
        self._roundable += model.model_computed_fields
        self._untyped = {name for name, declared in types.items() if declared.kind is kinds.ANY}
        self._set_origin = model._origin.__set__  # type: ignore[attr-defined]
        self._set_birth = model._birth.__set__  # type: ignore[attr-defined]
        self._parsers: dict[DocumentForm, Callable[[bytes], Any]] = {}

    @cached_property
    def _check(self) -> Callable[[list[Data]], Any]:
        return core_schemas.attribute_validator(self.model).validate_python

    @cached_property
    def _dump(self) -> Callable[..., Any]:
        return core_schemas.storage_serializer(self.model, is_stored, self._relational).to_python

    @cached_property
    def _simple(self) -> set[str]:
        return core_schemas.simple_fields(self.model) - self._excluded

    def stored_names(self, name: str) -> Sequence[str]:
        """The members that a field is written to."""
        return (name,)

    @property
    def filling(self) -> "Codec":
        """The codec for a row that is about to be written, which lets factories give it the values that it lacks."""
        return self

    def refuse_unaccepted(self, doc: Doc, current: Doc | None) -> None:
        """Raises SchemaError if the write gives a row something that the table's other programs could not read."""

    # Reading pages; see `document.joined`

    def parse(self, page: bytes, form: DocumentForm) -> list[Any]:
        if form not in self._parsers:
            copied = self.types.keys() & self._roundable if form == "shared" else ()
            copies = {name: name + document.COPY for name in copied}
            self._parsers[form] = core_schemas.document_validator(self.model, self.key.names, copies).validate_json
        exact = page
        if form == "shared" and document.TEXT_COPY_MARK in page:
            exact = b",".join(map(_expanded, texts_of(page)))
        try:
            models: list[Any] = self._parsers[form](b"[%b]" % exact)
        except pydantic.ValidationError as error:
            raise _unfit(page, error) from None
        if self.open:
            for model in models:
                extra = model.__pydantic_extra__
                for name in [n for n in extra if n in self.own or document.is_bookkeeping(n)]:
                    del extra[name]
        return models

    def load(self, page: bytes, form: DocumentForm, birth: int) -> list[Any]:
        """Models that remember their documents. The loops run in C."""
        models = self.parse(page, form)
        if len(models) == 1:
            self.remember(models[0], page, birth)
        else:
            deque(map(self._set_origin, models, texts_of(page)), 0)
            deque(map(self._set_birth, models, repeat(birth)), 0)
        return models

    def remember(self, model: Any, text: bytes | None, birth: int) -> None:
        self._set_origin(model, text)
        self._set_birth(model, birth)

    def projection(self, names: set[str], form: DocumentForm) -> Callable[[bytes], list[Any]]:
        """A parser of rows that need only have these attributes, several times faster than models."""
        if not names <= self._simple:
            return lambda page: self.parse(page, form)
        fields = {}
        for name in names:
            info, declared = self.model.model_fields[name], self.types[name]
            required = info.is_required() or name in self.key.names
            fields[name] = (declared.python, declared.nullable, msgspec.NODEFAULT if required else info.default)
        copied = [name for name in names if name in self._roundable and form == "shared"]
        quickly = projection.parser(fields, copied, shared=form == "shared")

        def parse(page: bytes) -> list[Any]:
            if not (copied and document.TEXT_COPY_MARK in page):
                with suppress(msgspec.DecodeError, ValueError, OverflowError, OSError):
                    return quickly(page)
            return self.parse(page, form)  # pydantic is more lenient, and otherwise explains

        return parse

    # Writing

    def values(self, model: Any) -> Data:
        """The attribute values that are stored."""
        state = model.__dict__
        values = state if len(state) == len(self.types) else {n: state[n] for n in self.types if n in state}
        return {**values, **model.__pydantic_extra__} if self.open else values

    def check(self, values: list[Data]) -> list[Any]:
        """Models made from attribute values. Assigning to an attribute validates nothing, so this does."""
        try:
            models: list[Any] = self._check(values)
        except pydantic.ValidationError as error:
            raise self._invalid(values, error) from None
        except Exception as failure:
            try:
                core_schemas.attribute_validator(self.model, blaming=True).validate_python(values)
            except pydantic.ValidationError as error:
                raise self._invalid(values, error) from failure
            raise
        return models

    def _invalid(self, values: list[Data], error: pydantic.ValidationError) -> StorageError:
        errors = _of_first_row(error)
        key = self.key.from_values(defaultdict(type(None), values[errors[0]["loc"][0]]))
        problems: list[Any] = [{**found, "loc": found["loc"][1:]} for found in errors]
        fields = tuple(dict.fromkeys(str(found["loc"][0]) for found in problems if found["loc"]))
        name = self.model.__name__
        message = f"{name} {key!r} is not valid: {_problems(error)}"
        return invalid_row(message, name, problems, model=self.model, key=key, fields=fields)

    def encode(self, models: Sequence[Any], form: DocumentForm) -> list[Doc]:
        """The documents of checked models, each proven to read back equal."""
        try:
            docs = self._documents(self._dump(models, warnings=False), form)
            copies = self.parse(document.page_of(docs), form)
        except Exception:  # the users' validators and serializers may raise anything
            return [self._encode_with_care(model, form) for model in models]
        for number, model in enumerate(models):
            copy, text = copies[number], docs[number].text
            unequal = (model.__dict__ != copy.__dict__ or self.open) and not reasons.same(model, copy)
            if unequal or (len(text) > 2 * MAX_NESTING and _too_deep(text)):
                docs[number] = self._encode_with_care(model, form)
        return docs

    def exact_documents(self, read: Sequence[Any]) -> list[bytes]:
        """The exact documents of models that are as they were read. If no user code made them, that needs no proof."""
        if self.open or not self._simple >= self.names:
            return [doc.text for doc in self.encode(read, "exact")]
        return list(map(dumps, self._dump(read, warnings=False)))

    def _documents(self, dumped: list[Data], form: DocumentForm) -> list[Doc]:
        if form == "exact":
            return [Doc(dumps(data), data) for data in dumped]
        return [Doc(dumps(self._shared(data)), data) for data in dumped]

    def _shared(self, data: Data) -> Data:
        if self.open:
            return document.shared_form(data, list(data), self._untyped | (data.keys() - self.types.keys()))
        return document.shared_form(data, self._roundable, self._untyped)

    # The slow way, for one row that the quick way failed on: it mends what it can, and otherwise says why not.

    def _encode_with_care(self, model: Any, form: DocumentForm) -> Doc:
        try:
            if reason := reasons.unstorable_value(model):
                raise self._refusal(model, reason)
            for name, value in self.values(model).items():
                self._check_embedded(model, value, name)
            [doc] = self._documents([self._dump_with_care(model)], form)
            if _too_deep(doc.text):
                raise RecursionError
        except RecursionError:
            raise self._refusal(model, f"it is nested more than {MAX_NESTING} levels deep, or holds itself") from None
        try:
            [copy] = self.parse(doc.text, form)
        except Exception as failure:
            raise self._refusal(model, self._why_unreadable(doc)) from failure
        if found := reasons.difference(model, copy, ""):
            [again] = self.check([self.values(model)])
            restless = reasons.difference(model, again, "")
            reason = reasons.explain_unstable_validator(restless) if restless else reasons.explain_difference(found)
            raise self._refusal(model, reason)
        return doc

    def _check_embedded(self, row: Any, value: Any, place: str) -> None:
        """Converts what was assigned to embedded models' fields, since pydantic takes a model on trust."""
        for name, item in (reasons.members(value) or {}).items():
            self._check_embedded(row, item, f"{place}.{name}")
        if isinstance(value, BaseModel):
            checker = core_schemas.attribute_validator(type(value), blaming=True)
            try:
                [valid] = checker.validate_python([_as_input(value)])
                [again] = checker.validate_python([_as_input(valid)])
            except pydantic.ValidationError as error:
                raise self._refusal(row, f"{place}.{_problems(error)}") from None
            if restless := reasons.difference(valid, again, place):
                raise self._refusal(row, reasons.explain_unstable_validator(restless))
            vars(value).update(vars(valid))

    def _dump_with_care(self, model: Any) -> Data:
        data: Data = {}
        for name in self.model.model_computed_fields.keys() - self._relational:
            try:
                getattr(model, name)
            except NotLoadedError:
                self._relational.add(name)
                vars(self).pop("_dump", None)
            except Exception as failure:
                raise self._refusal(model, f"its computed field {name} raises {failure!r}") from failure
        for name in (*self.values(model), *self.model.model_computed_fields):
            options = {"include": {0: {name}}, "warnings": False}
            try:
                [part] = self._dump([model], **options)
                if not document.is_serializable(part):  # pydantic may know one, as for a pattern or a fraction
                    part = document.make_serializable(part, self._dump([model], mode="json", **options)[0])
            except (TypeError, ValueError) as failure:
                reason = f"{name} has no form in JSON: {failure}. Declare its type, with a serializer if need be"
                raise self._refusal(model, reason) from failure
            data |= part
        return data

    def _why_unreadable(self, doc: Doc) -> str:
        for name in self._excluded:
            if self.model.model_fields[name].is_required():
                return f"{name} is not stored, and has no default to read back as. Give it one, or stored=True"
        try:
            core_schemas.document_validator(self.model, blaming=True).validate_json(dumps([doc.data]))
        except pydantic.ValidationError as error:
            return f"its stored form would be refused on reading, when validators run too: {_problems(error)}"
        return "its stored form would be refused on reading, by a validator of the whole row"

    def _refusal(self, model: Any, problem: str) -> StorageError:
        return StorageError(f"{self.model.__name__} {self.key.of(model)!r} cannot be stored: {problem}.")


def _as_input(model: BaseModel) -> Any:
    if isinstance(model, pydantic.RootModel):
        return model.root
    return {name: item for name, item in model if name in type(model).model_fields or name in (model.model_extra or ())}


def _expanded(text: bytes) -> bytes:
    return dumps(document.exact_values(text)) if document.TEXT_COPY_MARK in text else text


def _too_deep(text: bytes) -> bool:
    if text.count(b"[") + text.count(b"{") <= MAX_NESTING:
        return False
    level = [document.loads(text)]
    for _ in range(MAX_NESTING):
        nested = [item.values() if isinstance(item, dict) else item for item in level]
        level = [item for items in nested for item in items if isinstance(item, dict | list)]
    return bool(level)


def _problem(error: Any) -> str:
    # The value is left out: it may be a secret.
    return f"{'.'.join(map(str, error['loc'][1:])).rstrip(document.COPY) or 'the row'}: {error['msg']}"


def _of_first_row(error: pydantic.ValidationError) -> list[Any]:
    errors = error.errors(include_url=False)
    return [item for item in errors if item["loc"][:1] == errors[0]["loc"][:1]]


def _problems(error: pydantic.ValidationError) -> str:
    return "; ".join(map(_problem, _of_first_row(error)))


def _unfit(page: bytes, error: pydantic.ValidationError) -> UnreadableDocument:
    first = error.errors(include_url=False)[0]
    texts = texts_of(page)
    if first["loc"]:
        return UnreadableDocument(texts[int(first["loc"][0])], _problem(first))
    for text in texts:
        try:
            document.exact_values(text)
        except ValueError as problem:
            return UnreadableDocument(text, str(problem))
    return UnreadableDocument(texts[0], first["msg"])
