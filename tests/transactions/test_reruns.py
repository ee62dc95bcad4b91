"""@atomic runs a function again, and applies no change twice."""

import io
import itertools
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from types import SimpleNamespace

import pytest
from pydantic import computed_field

from rlj_om import ConflictError, EmbeddedJsonModel, Field, Rel, atomic, relation, transaction
from tests.support.accounts import elsewhere


@pytest.fixture
def site(each_backend):
    base = each_backend.base()

    class Profile(EmbeddedJsonModel):
        visits: int = 0

    class User(base):
        id: int = Field(primary_key=True, auto=True)
        karma: int = 0
        tags: list[str] = []
        profile: Profile = Profile()
        posts: Rel[list["Post"]] = relation()

    class Post(base):
        id: int = Field(primary_key=True, auto=True)
        userid: int = Field(default=None, foreign_key=User.id)
        user: Rel[User] = relation()

    class Clock(base):
        id: int = Field(primary_key=True)
        ticks: int = 0

    User.create(), Clock.create(id=1)
    runs = []

    def lose_first_run():
        """Return whether this is the run that will lose."""
        runs.append(Clock.get(1))
        if len(runs) == 1:
            elsewhere(Clock.find().update, ticks=1)
        return len(runs) == 1

    me = User.find().include(User.posts).one()
    return SimpleNamespace(User=User, Post=Post, me=me, runs=runs, lose_first_run=lose_first_run)


def add_karma(site, user):
    user.karma += 1


def add_tag(site, user):
    user.tags.append("new")


def add_visit(site, user):
    user.profile.visits += 1


def add_post(site, user):
    user.posts.append(site.Post())


CHANGES = [add_karma, add_tag, add_visit, add_post]


def changes_stored(site):
    user = site.User.get(1)
    return user.karma + len(user.tags) + user.profile.visits + site.Post.find().count()


@dataclass(slots=True, frozen=True)
class Request:
    user: object


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("held", [lambda me: me, lambda me: {"users": [me]}, Request], ids=["itself", "dict", "slots"])
def test_an_argument_is_put_back_before_the_next_run(site, change, held):
    tags = site.me.tags

    @atomic
    def handler(argument, seen):
        seen.append(site.lose_first_run())
        change(site, site.me)
        site.me.save()

    handler(held(site.me), seen := [])
    assert (changes_stored(site), seen) == (1, [True, False])
    assert site.me.tags is tags and site.me == site.User.get(1)


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("first_run_saves", [True, False])
def test_another_model_that_a_lost_run_changed_is_refused(site, change, first_run_saves):
    @atomic
    def handler():
        will_lose = site.lose_first_run()
        change(site, site.me)
        if first_run_saves or not will_lose:
            site.me.save()

    with pytest.raises(ConflictError, match="Pass it as an argument"):
        handler()
    assert (changes_stored(site), len(site.runs)) == (0, 2)


def test_so_is_an_update_from_its_changed_value(site):
    @atomic
    def handler():
        site.lose_first_run()
        site.me.karma += 1
        site.me.update(karma=site.me.karma)

    with pytest.raises(ConflictError):
        handler()
    assert changes_stored(site) == 0


def test_models_that_no_lost_run_has_changed_are_saved(site):
    new = site.User(tags=["made", "outside"], posts=[site.Post()])
    site.me.tags.append("changed before the call")

    @atomic
    def handler():
        site.lose_first_run()
        new.save()
        site.me.save()
        site.me.update(karma=site.me.karma + 1)

    handler()
    assert (site.User.get(1).karma, site.User.get(new.id), changes_stored(site)) == (1, new, 3)


@pytest.mark.parametrize("change", [add_karma, add_tag])
@pytest.mark.parametrize("refreshed", [True, False])
def test_a_model_that_each_run_reads_again_is_saved(site, change, refreshed):
    @atomic
    def handler():
        site.lose_first_run()
        user = site.me if refreshed else site.User.find().first()
        if refreshed:
            user.refresh()
        change(site, user)
        user.save()

    handler()
    assert changes_stored(site) == 1


@pytest.mark.parametrize("child_was_saved", [True, False])
def test_a_child_does_not_keep_its_parents_rolled_back_key(site, child_was_saved):
    user = site.User()
    with suppress(ZeroDivisionError), transaction():
        post = site.Post(user=user.save())
        if child_was_saved:
            post.save()
        raise ZeroDivisionError
    assert user.id is post.id is None and (post.userid is None or not child_was_saved)
    user.save()
    assert site.Post.get(post.save().id).userid == user.id == post.userid


def test_the_arguments_of_a_partial_are_put_back(site):
    def handler(user):
        site.lose_first_run()
        user.karma += 1
        user.save()

    atomic(partial(handler, site.me))()
    assert changes_stored(site) == 1


@pytest.mark.parametrize(
    "write",
    [
        lambda site: site.me.model_copy().save(),
        lambda site: site.User.find().update(karma=site.me.karma),
        lambda site: site.User.get(1).update(karma=site.me.karma),
    ],
    ids=["a copy", "by query", "another model"],
)
def test_a_value_that_was_changed_twice_reaches_no_other_write(site, write):
    @atomic
    def handler():
        site.lose_first_run()
        site.me.karma += 1
        write(site)

    with pytest.raises(ConflictError, match="Pass it as an argument"):
        handler()
    assert changes_stored(site) == 0


@pytest.mark.parametrize("change", CHANGES)
def test_a_new_model_that_a_lost_run_changed_and_left_unsaved_is_refused(site, change):
    new = site.User(posts=[])

    @atomic
    def handler():
        will_lose = site.lose_first_run()
        change(site, new)
        if not will_lose:
            new.save()

    with pytest.raises(ConflictError, match="Pass it as an argument"):
        handler()
    assert (site.User.find().count(), site.Post.find().count()) == (1, 0)


@pytest.mark.parametrize("change", [add_karma, add_tag, add_visit])
@pytest.mark.parametrize("is_new", [True, False])
def test_a_change_in_place_does_not_reach_an_update_by_query_twice(site, change, is_new):
    user = site.User() if is_new else site.me

    @atomic
    def handler():
        site.lose_first_run()
        change(site, user)
        site.User.find().update(**user.model_dump(include={"karma", "tags", "profile"}))

    with pytest.raises(ConflictError, match="Pass it as an argument"):
        handler()
    assert changes_stored(site) == 0


def test_a_list_that_is_only_read_may_be_written_anywhere(site):
    @atomic
    def handler():
        site.lose_first_run()
        site.User.find().update(tags=[*site.me.tags, "new"], karma=len(site.me.posts))

    handler()
    assert changes_stored(site) == 1


def test_a_rollback_keeps_what_the_caller_changed_after_a_write(site):
    me, kept, removed, later = site.me, site.Post(), site.Post(), site.Post()
    with suppress(ZeroDivisionError), transaction():
        me.update(karma=5, tags=["dropped"])
        me.karma = 9
        me.posts += [kept, removed]
        me.save()
        me.posts.remove(removed)
        me.posts.append(later)
        raise ZeroDivisionError
    stored = site.User.get(me.save().id)
    assert (stored.karma, stored.tags) == (9, [])
    assert site.Post.find().sort_by("id").all() == [kept, later]


def test_a_rollback_puts_back_a_parent_that_an_update_had_unloaded(site):
    user = site.User()
    post = site.Post(user=user)
    with suppress(ZeroDivisionError), transaction():
        post.save()
        post.update(userid=1)
        raise ZeroDivisionError
    assert site.Post.get(post.save().id).userid == user.id != 1


def test_a_rollback_outdates_a_cached_computed_field(each_backend):
    class Square(each_backend.base()):
        side: int = 2

        @computed_field
        @cached_property
        def area(self) -> int:
            return self.side**2

    square = Square.create()
    with suppress(ZeroDivisionError), transaction():
        square.update(side=3)
        assert square.area == 9
        raise ZeroDivisionError
    assert (square.side, square.area) == (2, 4)


@pytest.mark.parametrize(
    ("given", "take"),
    [
        (lambda: (karma for karma in [5]), list),
        (lambda: map(int, "5"), list),
        (lambda: io.StringIO("5"), list),
        (lambda: [5], lambda karmas: [karmas.pop()] if karmas else []),
        (lambda: {"karmas": [5]}, lambda body: body.pop("karmas", [])),
        (lambda: {"karmas": iter([5])}, lambda body: list(body["karmas"])),
        (lambda: [{"karmas": [5]}], lambda bodies: bodies[0].pop("karmas", [])),
    ],
)
def test_a_function_does_not_run_again_with_an_argument_that_it_has_used_up(site, given, take):
    @atomic
    def sign_up(karmas, loses):
        if loses:
            site.lose_first_run()
        site.User.add([site.User(karma=karma) for karma in take(karmas)])

    with pytest.raises(ConflictError, match="used up"):
        sign_up(given(), loses=True)
    assert (len(site.runs), site.User.find().count()) == (1, 1)
    sign_up(given(), loses=False)
    assert site.User.find(site.User.karma == 5).count() == 1


def test_a_function_runs_again_beside_files_and_iterators_that_it_has_not_read(site):
    @atomic
    def sign_up(settings):
        site.lose_first_run()
        site.User.create(karma=settings["karma"])

    sign_up({"karma": 5, "upload": io.BytesIO(b"5"), "ids": iter([1]), "later": (number for number in [1])})
    assert (len(site.runs), site.User.find(site.User.karma == 5).count()) == (2, 1)


def test_a_function_runs_again_with_arguments_that_have_lost_nothing(site, tmp_path):
    @atomic
    def sign_up(karmas, numbers, notes, log):
        site.lose_first_run()
        notes.append(next(numbers))
        log.write("run")
        site.User.add([site.User(karma=karma) for karma in karmas])

    with (tmp_path / "log").open("w") as log:
        sign_up([5], itertools.count(), [], log)
    assert (len(site.runs), site.User.find(site.User.karma == 5).count()) == (2, 1)
