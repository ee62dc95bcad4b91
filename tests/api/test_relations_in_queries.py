"""Conditions and joins that follow a relation, with SQLite as the oracle."""

import pytest

from rlj_om import Field, QueryError, Rel, alias, func, relation, trace, transaction
from tests.support.small_shop import ids
from tests.support.tracker import tracker

LABELLED = "exists(select 1 from Tagging t join Label l on l.id = t.labelid where t.issueid = i.id and {})"
ASSIGNED = "exists(select 1 from User u where u.id = i.assigneeid and {})"


def test_drawn_conditions(each_backend):
    app = tracker(each_backend)
    Issue, Label, User, draw = app.Issue, app.Label, app.User, app.draw
    users, labels = User.find().sort_by("id").all(), Label.find().sort_by("id").all()

    def leaf():
        name, letter, n = draw.choice(["bug", "docs", "ux"]), draw.choice("abc"), draw.randrange(5)
        has_boss = f"exists(select 1 from User b where b.id = u.bossid and b.name = '{letter}')"
        return draw.choice(
            [
                (Issue.labels.any(), LABELLED.format("1")),
                (Issue.labels.any(Label.name == name), LABELLED.format(f"l.name = '{name}'")),
                (Issue.labels.where(Label.id > n).any(), LABELLED.format(f"l.id > {n}")),
                (Issue.labels.any(Label.id == Issue.points), LABELLED.format("l.id = i.points")),
                (Issue.labels.contains(labels[n]), LABELLED.format(f"l.id = {n}")),
                (Issue.assignee.has(User.name == letter), ASSIGNED.format(f"u.name = '{letter}'")),
                (Issue.assignee.has(User.boss.has(User.name == letter)), ASSIGNED.format(has_boss)),
                (
                    Issue.assignee.has(User.issues.any(Issue.points == n)),
                    ASSIGNED.format(f"exists(select 1 from Issue o where o.assigneeid = u.id and o.points = {n})"),
                ),
                (Issue.assignee == users[n], f"i.assigneeid = {n}"),
                (Issue.assignee != users[n], f"i.assigneeid != {n}"),
                (Issue.assignee.in_(users[n : n + 2]), f"i.assigneeid in ({n}, {n + 1})"),
                (Issue.assignee == None, "i.assigneeid is null"),
            ]
        )

    for _ in range(25):
        (a, a_sql), (b, b_sql) = leaf(), leaf()
        condition, where = draw.choice(
            [(a, a_sql), (~a, f"not {a_sql}"), (a & ~b, f"{a_sql} and not {b_sql}"), (a | b, f"{a_sql} or {b_sql}")]
        )
        assert sorted(ids(Issue.find(condition))) == app.sql(f"select id from Issue i where {where} order by 1"), where


def test_a_relation_to_the_same_table_nests_and_works_from_an_alias(each_backend):
    app = tracker(each_backend)
    User, other = app.User, alias(app.User)
    grandparents = app.sql("select distinct b.bossid from User a join User b on a.bossid = b.id where b.bossid >= 0")
    assert sorted(ids(User.find(User.reports.any(User.reports.any())))) == sorted(grandparents) != []
    assert sorted(ids(other.find(other.reports.any(User.name == "a")))) == app.sql(
        "select distinct bossid from User where name = 'a' and bossid is not null order by 1"
    )
    assert ids(User.find().left_join(User.boss).sort_by("id")) == app.sql("select id, bossid from User order by 1")


def test_joins(db):
    app = tracker(db)
    Issue, Label, User = app.Issue, app.Label, app.User
    for method, join in (("join", "join"), ("left_join", "left join")):
        for conditions, test in (((), "1"), ((Label.name == "bug",), "l.name = 'bug'")):
            query = getattr(Issue.find(), method)(Issue.labels, *conditions)
            expected = app.sql(
                f"select i.id, l.id from Issue i {join} (Tagging t join Label l on l.id = t.labelid) "
                f"on t.issueid = i.id and {test} order by 1, 2"
            )
            assert ids(query.sort_by(Issue.id, Label.id)) == expected
            assert query.count() == len(expected)
        query = getattr(Issue.find(), method)(Issue.assignee, User.name != "a").sort_by("id")
        assert ids(query) == app.sql(
            f"select i.id, u.id from Issue i {join} User u on u.id = i.assigneeid and u.name != 'a' order by 1"
        )
    counts = User.find().join(User.issues).join(Issue.labels).group_by(Label.name).select(Label.name, func.count())
    assert counts.sort_by(Label.name).all() == app.sql(
        "select l.name, count(*) from Issue i join Tagging t on t.issueid = i.id join Label l on l.id = t.labelid "
        "where assigneeid is not null group by 1 order by 1"
    )


def test_a_transaction_sees_its_own_links_and_can_write_by_them(each_backend):
    app = tracker(each_backend, issues=3)
    Issue, Label = app.Issue, app.Label
    with transaction():
        app.Tagging.create(issueid=1, labelid=4)
        assert Issue.find(Issue.labels.any(Label.id == 4)).update(title="found") == 1
    assert ids(Issue.find(Issue.title == "found")) == [1]


def test_mistakes_are_refused(plain_db):
    app = tracker(plain_db, issues=1)
    Issue, label = app.Issue, app.Label.get(1)
    for mistake, message in [
        (lambda: Issue.assignee == label, "compared with a User"),
        (lambda: Issue.assignee == 1, "compared with a User"),
        (lambda: Issue.labels == label, "holds many rows"),
        (lambda: Issue.labels.limit(1).any(), "only for include"),
        (lambda: Issue.find().join(Issue.labels, on=True), "takes no on="),
        (lambda: app.User.find().join(Issue.labels).all(), "not in this query"),
    ]:
        with pytest.raises(QueryError, match=message):
            mistake()


def test_a_common_label_does_not_make_a_narrow_query_read_all_its_links(each_backend):
    Base = each_backend.base()

    class Tag(Base):
        name: str = Field(unique=True)

    class Post(Base):
        id: int = Field(primary_key=True)
        author: int = Field(index=True)
        tags: Rel[list[Tag]] = relation(through="Link")

    class Link(Base):
        postid: int = Field(foreign_key="Post.id")
        tagid: str = Field(foreign_key="Tag.pk")

    common = Tag.create(name="common")
    Post.add([Post(id=n, author=n // 3) for n in range(900)])
    Link.add([Link(postid=n, tagid=common.pk) for n in range(900)])
    tagged = Post.find(Post.tags.any(Tag.name == "common"))
    with trace() as calls:
        assert sorted(ids(tagged.where(Post.author == 1))) == [3, 4, 5]
        assert ids(tagged.paginate(3).items) == [0, 1, 2]
    assert max(call.rows_read for call in calls) < 600
