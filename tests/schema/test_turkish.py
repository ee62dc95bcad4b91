"""Case follows a field's language: Turkish pairs I with ı, and İ with i."""

import pytest

import rlj_om
from rlj_om import Field, UniqueError
from rlj_om.api.expressions import fields

TEXTS = ["ILIK", "ılık", "İLİK", "ilik"]


def table(Base):
    class Note(Base):
        id: int = Field(primary_key=True)
        text: str = Field(full_text_search=True, language="turkish")
        word: str = Field(index=True, case_sensitive=False, language="turkish")

    return Note


def assert_found(Note):
    for text, wanted in zip(TEXTS, [[0, 1], [0, 1], [2, 3], [2, 3]], strict=True):
        for condition in (Note.text % text, Note.word == text):
            assert [note.id for note in Note.find(condition).sort_by("id")] == wanted


def test_words_and_folded_text(each_backend):
    Note = table(each_backend.base())
    Note.add([Note(id=number, text=text, word=text) for number, text in enumerate(TEXTS)])
    assert_found(Note)
    assert Note.find(Note.word == Note.text).count() == 4
    statement = "with t as (select id, word from Note) select sum(id) from t group by word order by 1"
    assert rlj_om.sql(statement, models=[Note]) == [(1,), (5,)]


def test_unique_text(each_backend):
    class User(each_backend.base()):
        name: str = Field(unique=True, case_sensitive=False, language="turkish")

    User.add([User(name="ILIK"), User(name="ilik")])
    with pytest.raises(UniqueError):
        User(name="ılık").save()


def test_rows_that_were_indexed_by_unicodes_default(each_backend, monkeypatch):
    Base = each_backend.base()
    with monkeypatch.context() as patch:
        patch.setattr(fields, "analysis_of", str)  # as 0.1.0 had it
        Old = table(Base)
    Old.add([Old(id=number, text=text, word=text) for number, text in enumerate(TEXTS)])
    Note = table(Base)
    assert_found(Note)
    rlj_om.migrate(Note)
    assert_found(Note)
    assert "text index" in Note.find(Note.text % "ılık").explain()
    assert rlj_om.check(Note) == rlj_om.migrate(Note, drop=True) == []
