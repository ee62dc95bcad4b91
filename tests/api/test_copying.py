"""Copies and clones of rows, changed keys, rows that refer to each other, and cached computed fields."""

import asyncio
import copy
from contextlib import nullcontext
from functools import cached_property
from types import SimpleNamespace

import pytest
from pydantic import computed_field

import rlj_om
from rlj_om import EmbeddedJsonModel, Field, QueryError, Rel, UniqueError, relation, transaction

in_a_block_or_not = pytest.mark.parametrize("block", [nullcontext, transaction])


@pytest.fixture
def school(each_backend):
    Base = each_backend.base()

    class Teacher(Base):
        id: int = Field(primary_key=True, auto=True)

    class Quiz(Base):
        id: int = Field(primary_key=True, auto=True)
        title: str = ""
        teacherid: int | None = Field(default=None, foreign_key=Teacher.id)
        teacher: Rel[Teacher | None] = relation()
        questions: Rel[list["Question"]] = relation()
        tags: Rel[list["Tag"]] = relation(through="Tagging")

    class Question(Base):
        id: int = Field(primary_key=True, auto=True)
        quizid: int | None = Field(default=None, foreign_key=Quiz.id)
        quiz: Rel[Quiz | None] = relation()

    class Tag(Base):
        name: str = Field(primary_key=True)
        quizzes: Rel[list[Quiz]] = relation(through="Tagging")

    class Tagging(Base):
        quizid: int = Field(foreign_key=Quiz.id, on_delete="cascade")
        tag: str = Field(foreign_key=Tag.name)
        quiz: Rel[Quiz] = relation()

        class Meta:
            composite_key = ("quizid", "tag")

    def load(key):
        return Quiz.find(Quiz.id == key).include(Quiz.teacher, Quiz.questions, Quiz.tags).one()

    Quiz.create(title="one", teacher=Teacher(), questions=[Question()], tags=[Tag(name="easy")])
    models = (Teacher, Quiz, Question, Tag, Tagging)
    yield SimpleNamespace(load=load, **{model.__name__: model for model in models})
    assert rlj_om.check(*models) == []


@pytest.mark.parametrize("deep", [False, True])
def test_model_copy_changes_relations_as_assignment_does(school, deep):
    other = school.Teacher.create()
    assert "teacher" not in school.load(1).model_copy(update={"teacherid": 2}, deep=deep).model_dump()
    with pytest.raises(QueryError, match="different rows"):
        school.load(1).model_copy(update={"teacherid": 1, "teacher": other}, deep=deep)
    original = school.load(1)
    saved = original.model_copy(update={"teacher": other, "tags": [school.Tag(name="hard")]}, deep=deep).save()
    assert saved.model_dump() == school.load(1).model_dump()
    assert (saved.teacherid, [tag.name for tag in saved.tags], original.teacher.id) == (2, ["hard"], 1)


@in_a_block_or_not
@pytest.mark.parametrize("key", [None, 2])
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda row: row])
def test_a_clone_gets_links_of_its_own_and_takes_no_children(school, duplicate, key, block):
    before, clone = school.load(1).model_dump(), duplicate(school.load(1))
    clone.id = key
    with block():
        clone.save()
        clone.save()
    assert (school.load(1).model_dump(), school.load(2).model_dump()) == (before, clone.model_dump())
    assert clone.model_dump() == before | {"id": 2, "questions": []}


def test_related_clones_are_inserted(school):
    before, clone = school.load(1).model_dump(), copy.deepcopy(school.load(1))
    clone.id = clone.teacher.id = clone.questions[0].id = None
    school.Quiz.add([clone])
    assert (school.load(1).model_dump(), school.load(2).model_dump()) == (before, clone.model_dump())
    assert (clone.teacherid, clone.questions[0].id) == (2, 2)


def test_a_deleted_row_that_is_saved_again_gets_its_links_back(school):
    school.Question.find().delete()
    quiz = school.load(1)
    quiz.delete()
    assert quiz.save().model_dump() == school.load(1).model_dump() and len(quiz.tags) == 1


@in_a_block_or_not
@pytest.mark.parametrize(
    ("write", "error"),
    [
        (lambda row: row.save(), UniqueError),
        (lambda row: row.save(xx=True), UniqueError),
        (lambda row: type(row).add([row]), UniqueError),
        (lambda row: row.update(title="mine"), QueryError),
        (lambda row: row.delete(), QueryError),
        (lambda row: row.expire(0), QueryError),
    ],
)
def test_a_model_with_a_changed_key_leaves_that_keys_row_alone(db, write, error, block):
    class Note(db.base()):
        id: int = Field(primary_key=True)
        title: str = ""

    notes = Note.add([Note(id=1, title="a"), Note(id=2, title="b")])
    note = Note.get(1)
    note.id = 2
    with pytest.raises(error), block():
        write(note)
    assert Note.find().sort_by("id").all() == notes


def test_nor_when_its_update_is_merged_with_others(school):
    Quiz = school.Quiz
    theirs, mine = Quiz.create(title="two"), Quiz.get(1)
    mine.id = 2

    async def together():
        updates = [row.aupdate(title=Quiz.title) for row in (theirs, theirs, mine)]
        return await asyncio.gather(*updates, return_exceptions=True)

    assert list(map(type, asyncio.run(together()))) == [type(None), type(None), QueryError]


def test_a_changed_key_inserts_and_force_replaces(school):
    Quiz = school.Quiz
    with pytest.raises(UniqueError), transaction():
        quiz = Quiz(id=5).save()
        quiz.id = 1
        quiz.save()
    quiz = Quiz.get(1)
    quiz.id = 2
    with transaction():
        quiz.save().update(title="two")
    quiz.id = 1
    assert quiz.save(nx=True) is None
    quiz.save(force=True)
    assert Quiz.find().select("id", "title").sort_by("id").all() == [(1, "two"), (2, "two")]


def test_a_relation_cannot_change_a_stored_rows_key(school):
    link, other = school.Tagging.find().include(school.Tagging.quiz).one(), school.Quiz.create()
    for change in (
        lambda: setattr(link, "quiz", other),
        lambda: setattr(link, "quiz", school.Quiz()),
        lambda: link.model_copy(update={"quiz": other}),
        lambda: link.update(quiz=other),
        lambda: (setattr(link.quiz, "id", None), link.save()),
    ):
        with pytest.raises(QueryError, match="primary key"):
            change()
    link.quiz = school.Quiz.get(1)
    assert school.Tagging.find().all() == [link.save()]


def test_rows_that_refer_to_each_other_can_be_dumped_copied_and_compared(school):
    quiz = school.Quiz()
    quiz.questions = [school.Question(quiz=quiz), school.Question(quiz=quiz)]
    bare = {"id": 2, "title": "", "teacherid": None}
    assert quiz.save().model_dump() == bare | {"questions": [{"id": n, "quizid": 2, "quiz": bare} for n in (2, 3)]}
    assert '"quizid":2' in quiz.questions[0].model_dump_json()
    twin = copy.deepcopy(quiz)
    assert twin == quiz and twin.questions[0].quiz is twin and repr(twin) == repr(quiz)


def test_a_dump_does_not_follow_every_path_through_a_web_of_rows(school):
    quizzes, tags = [school.Quiz(id=n) for n in range(12)], [school.Tag(name=str(n)) for n in range(12)]
    for quiz, tag in zip(quizzes, tags, strict=True):
        quiz.tags, tag.quizzes = tags, quizzes
    assert quizzes[0].model_dump_json().count('"tags"') == 12


class Square(EmbeddedJsonModel):
    side: int

    @computed_field
    @cached_property
    def area(self) -> int:
        return self.side**2


def test_a_cached_computed_field_follows_every_change(db):
    class Plot(db.base()):
        sides: list[int]
        shed: Square = Square(side=1)

        @computed_field
        @cached_property
        def fence(self) -> int:
            return sum(self.sides)

    plot = Plot.create(sides=[1])
    changes = [
        lambda: plot.update(sides=[2]),
        lambda: setattr(plot, "sides", [3]),
        lambda: (plot.sides.append(1), plot.save()),
        lambda: (Plot.find().update(sides=[5]), plot.refresh()),
    ]
    for before, change in enumerate(changes, 1):
        assert plot.fence == before
        change()
    assert (plot.fence, plot.model_copy(update={"sides": [6]}).fence) == (5, 6)
    plot.refresh()
    with pytest.raises(KeyError), transaction():
        plot.update(sides=[7])
        assert plot.fence == 7
        raise KeyError
    assert (plot.fence, plot.shed.area, plot.shed.model_copy(update={"side": 3}).area) == (5, 1, 9)
    plot.shed.side = 2
    assert plot.save().model_dump() == Plot.get(plot.pk).model_dump()
