"""Drawn queries of the skewed forum that the planner may ask in another form."""

from rlj_om import asc, col, desc, exists
from tests.support.skewed_forum import Condition, Question


def rewritten_questions(forum):
    """Yield one question of each shape that no index serves as it is written, or whose exists() has several steps."""
    Board, Topic, Label = forum.models
    chance, limit, tag = forum.chance, forum.chance.choice([1, 5, 20]), forum.condition(Label, "tag", "=")
    few, tenant = forum.condition(Topic, chance.choice(["author", "created"]), "="), forum.condition(Board, "tenant")
    labelled = exists(Label.find(Label.topic == Topic.id, tag.test))
    has_label = f"exists(select 1 from label where topic = topic.id and {tag.sql})"

    # A topic's score is sometimes a board's key, and sometimes NULL.
    joined, join = chance.choice(
        [
            (Topic.find().join(Board), "topic join board on board = board.id"),
            (Topic.find().left_join(Board, on=Topic.score == Board.id), "topic left join board on score = board.id"),
            (Board.find().left_join(Topic), "board left join topic on board = board.id"),
        ]
    )
    pairs, rows = joined.select(Topic.id, Board.id), f"select topic.id, board.id from {join}"
    other = chance.choice([tenant, tenant, Condition(col(Board.tenant).is_null(), "tenant is null")])
    either = pairs.where(few.test | other.test)
    yield Question("or across a join", either.all, f"{rows} where {few.sql} or {other.sql}", False)
    page, order = forum.page(Topic.find(few.test | labelled).select(Topic.id, Topic.views))
    yield Question(
        "or with exists", page.all, f"select id, views from topic where {few.sql} or {has_label} {order}", True
    )

    is_of_boards = "topic left" in join
    name = chance.choice(["board.tenant", "board.id"] if is_of_boards else ["topic.created", "topic.score"])
    column = getattr(Board if is_of_boards else Topic, name.partition(".")[2])
    key, order = chance.choice(
        [
            (column, name),
            (desc(column), f"{name} desc"),
            (asc(column).nulls_last(), f"{name} nulls last"),
            (desc(column).nulls_first(), f"{name} desc nulls first"),
        ]
    )
    page = pairs.sort_by(key, Topic.id, Board.id).offset(2).limit(limit)
    yield Question("page by a padded side", page.all, f"{rows} order by {order}, 1, 2 limit {limit} offset 2", True)

    nested, topics = exists(Topic.find(Topic.board == Board.id, labelled)), "select 1 from topic where board = board.id"
    boards, sql = chance.choice(
        [
            (Board.find(nested), f"exists({topics} and {has_label})"),
            (Board.find(~nested), f"not exists({topics} and {has_label})"),
            (
                Board.find().left_join(Topic, few.test).where(col(Topic.id).is_null()),
                f"not exists({topics} and {few.sql})",
            ),
        ]
    )
    page = boards.select(Board.id, Board.kind).sort_by(Board.id).limit(limit)
    yield Question("nested exists", page.all, f"select id, kind from board where {sql} order by 1 limit {limit}", True)

    state = forum.value("state")
    test, sql = chance.choice(
        [
            (Topic.state != state, f"state != '{state}'"),
            (col(Topic.state).not_in(["open", state]), f"state not in ('open', '{state}')"),
            (col(Topic.score).not_in([0, limit]), f"score not in (0, {limit})"),
        ]
    )
    page, order = forum.page(Topic.find(test).select(Topic.id, Topic.views), fields=("state", "score", "views"))
    yield Question("page of an exclusion", page.all, f"select id, views from topic where {sql} {order}", True)
