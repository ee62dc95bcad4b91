"""Further drawn queries of the skewed forum, for the tests that compare costs with SQLite's."""

from rlj_om import alias, col, desc, exists, func
from tests.support.skewed_forum import Question, expressions_of, sql_of

# In these statements, `topics` and `others` are conditions on topics, `few` is one that an index serves, and `boards`
# is one on boards. `page` sorts by `id` and `created`, and has a limit. Any statement that ends in a limit is in order.
STATEMENTS = {
    # Constants and tests
    "number as text": "select id from topic where created {less} '{low}'",
    "fraction": "select id from topic where created {less} {low}.5",
    "fraction as text": "select id from topic where created {less} '{low}.5'",
    "word above every number": "select id from topic where score {greater} 'many'",
    "word beside a filter": "select id from topic where score {less} 'many' and {few}",
    "text below a number": "select id from topic where state {less} {low}",
    "whole float": "select id from topic where author = {author}.0",
    "list of mixed types": "select id from topic where created in ({low}, '{high}', 7.0, 'none', null)",
    "computed constant": "select id from topic where created > {high} + 100 / 3",
    "constant first": "select id from topic where {high} < created and {topics}",
    "between": "select id from topic where created between {low} and {high} and created < {low} + 40",
    "not between": "select id from topic where created not between {low} and 1000000",
    "negated range": "select id from topic where not (created >= {low} or views > 90)",
    "is null": "select id from topic where score is null and {topics}",
    "is a value": "select id from topic where score is {author}",
    "keys": "select id, views from topic where id in ({low}, {high}, {author}) or id = 7",
    "false": "select id from topic where {topics} and 1 = 0",
    "empty list": "select id from topic where id in ()",
    "glob": "select id from topic where state glob 'sp*' and {few}",
    "text range": "select id from topic where state >= 'sp' and state < 'sq'",
    "row value": "select id from topic where (board, created) = ({board}, {low})",
    "keyset of row values": "select id, created from topic where (created, id) > ({high}, 5) order by 2, 1 limit 5",
    "keyset": "select id, created from topic where created < {high} or (created = {high} and id < 900) "
    "order by created desc, id desc limit {limit}",
    "list of values": "select id from topic where id in (values ({low}), ({high}))",
    "list of a constant select": "select id from topic where id in (select {low} union select {high})",
    "listed rows": "select id from topic where (board, created) in (({board}, {low}), (0, {high}))",
    "rows of values": "select id from topic where (board, created) in (values ({board}, {low}), (0, {high}))",
    "between rows": "select id from topic where (created, id) between ({low}, 5) and ({low} + 3, 5)",
    "keyset from a row": "select id from topic where (created, id) > (select created, id from topic where id = {top})",
    "texts in json": 'select id from label where tag in (select value from json_each(\'["t11", "none", null]\'))',
    "joined to json": "select key, topic.id from json_each('[[{low}], [\"{high}\"]]') "
    "left join topic on topic.id = value ->> 0",
    "joined to rows": "with v(b, c) as (values (0, {low}), (1, {high})) "
    "select b, id from v left join topic on (board, created) = (b, c)",
    "constant from a cte": "with v as (select {low} n) select id from topic where created = (select n from v)",
    # Limits
    "any rows": "select count(*) from (select id from topic where {topics} limit {limit})",
    "no rows": "select id from topic where {topics} order by views limit 0",
    "far offset": "select id, created from topic where {few} {page} offset 150",
    "page of a subquery": "select id + 1, created from (select id, created from topic where {topics}) {page}",
    "page of a cte": "with t as (select id, created from topic where {topics}) select * from t {page}",
    "filtered page of a cte": "with t as (select * from topic) select id, created from t topic where {topics} {page}",
    "page under a function": "select id, abs(views) from topic where {topics} {page}",
    "page with a function's test": "select id, created from topic where {topics} and views % 3 = 0 {page}",
    "page with a case": "select id, case when views > 50 then 'hot' end from topic where {topics} {page}",
    "page with nulls last": "select id from topic order by score {direction} nulls last, id limit {limit}",
    "page sorted again": "select * from (select id, views from topic where {topics} {page}) order by 2, 1 limit 99",
    "page of distinct values": "select distinct created from topic order by 1 {direction} limit {limit}",
    "page of groups": "select created, count(*) from topic group by created order by 1 {direction} limit {limit}",
    "page of groups' sums": "select id, sum(views) from topic where {topics} group by id order by 1 limit {limit}",
    "page under having": "select created, count(*) from topic group by created having sum(views) > 40 "
    "order by 1 {direction} limit {limit}",
    "page with neighbours": "select id, lag(views) over (order by id), lead(views, 2) over (order by id) from topic "
    "order by id {direction} limit {limit}",
    "cte page with a function's test": "with p as (select id, board from topic where views % 3 = 0 {page}) "
    "select p.id, kind from p join board on board.id = p.board",
    "optional filter": "select id from topic where author = coalesce({author}, author) and views % 2",
    "cross join": "select count(*) from (select 1 from topic, board, label limit {limit})",
    # Compounds
    "union all": "select id, created from topic where {topics} union all select id, kind from board {page}",
    "union": "select id, created from topic where {topics} union select id, created from topic where {others} {page}",
    "except": "select id, created from topic where {topics} except select id, created from topic where {others} {page}",
    "intersect": "select id, created from topic where {topics} "
    "intersect select id, created from topic where {others} {page}",
    "except another table": "select id from topic where {topics} except select topic from label "
    "order by 1 {direction} limit {limit}",
    "intersect another table": "select id from topic where {topics} intersect select topic from label "
    "order by 1 {direction} limit {limit}",
    "whole except": "select id from topic where {few} except select id from topic where {others}",
    "whole intersect": "select id from topic where {few} intersect select topic from label",
    "values except a table": "values ({low}), (-1) except select id from topic",
    "intersect with nulls": "select score from topic where id = {low} intersect select created from topic",
    "filtered union": "select id from (select id, created from topic union all select id, topic from label) "
    "where created = {low}",
    # Joins with subqueries
    "page joined to a cte": "with b as (select id key from board where {boards}) "
    "select id, created from topic join b on key = board {page}",
    "page joined to a subquery": "select id, created, kind from topic "
    "join (select id key, kind from board where {boards}) on key = board where {topics} {page}",
    "cte page joined": "with p as (select id, board, created from topic where {topics} {page}) "
    "select p.id, kind from p join board on board.id = p.board",
    "cte page left joined": "with p as (select id, created from topic where {topics} {page}) "
    "select p.id, tag from p left join label on label.topic = p.id",
    "cte page with counts": "with p as (select id, created from topic where {topics} {page}) "
    "select id, (select count(*) from label where topic = p.id) from p",
    "page joined to counts": "with c as (select topic, count(*) n from label group by topic) "
    "select id, created, n from topic left join c on c.topic = id where {topics} {page}",
    "cte used twice": "with t as (select id, board, created from topic where {few}) "
    "select id from t where created = (select max(created) from t)",
    "joined to values": "with v(key) as (values ({low}), ({high})) select id, views from v join topic on id = key",
    "joined to the last of each": "select id from topic join (select board b, max(created) last from topic "
    "where board in ({board}, 40, 41) group by board) on board = b and created = last",
    "in a page": "select id from label where topic in (select id from topic where {topics} {page})",
    "in a union": "select id from topic where id in (select topic from label where id < {author} "
    "union select id from board where {boards})",
    "not in": "select id, created from topic where {topics} and id not in (select topic from label) {page}",
    "listed or found": "select id from topic where created = {low} or id in (select topic from label where id < 9)",
    "listed pairs": "select id from topic where (board, created) in (select id, seen from board where {boards})",
    "listed as a result": "select id, id in (select topic from label) from topic where {few}",
    # Joins
    "join to the last child": "select board.id, views from board join topic "
    "on topic.id = (select max(id) from topic e where e.board = board.id) where {boards}",
    "left join to the newest child": "select board.id, views from board left join topic on topic.id = "
    "(select id from topic e where e.board = board.id order by created desc, id limit 1) where {boards}",
    "page of a left join": "select topic.id, tag from topic left join label on label.topic = topic.id "
    "where {topics} order by created {direction}, topic.id, label.id limit {limit}",
    "page of a join under a function": "select topic.id, kind + views from topic join board on board.id = board "
    "where {topics} order by created {direction}, topic.id limit {limit}",
    "left join that is inner": "select topic.id from topic left join label on label.topic = topic.id "
    "where tag = 't10' and views % 2 = 0",
    "page of a left join that is inner": "select topic.id from board left join topic on board = board.id "
    "where views % 2 = 0 order by topic.id {direction} limit {limit}",
    "join from the smaller filter": "select topic.id, -views from topic join label on label.topic = topic.id "
    "where state = 'open' and label.id between {low} and {low} + 9",
    "right join": "select topic.id, tag from label right join topic on label.topic = topic.id where {few}",
    "self join": "select topic.id, e.id from topic join topic e on e.created = topic.created where topic.id = {high}",
    "join on a sum": "select topic.id, e.views from topic join topic e on e.id = topic.id + 1 where {few}",
    "join with a carried constant": "select label.id from topic join label on label.topic = topic.id "
    "where topic.id between {low} and {low} + 20",
    "join on a range": "select e.id from topic join topic e on e.created between topic.created and topic.created + 1 "
    "where topic.id = {low}",
    "join on either": "select topic.id from board join topic on topic.id = board.id or topic.id = board.seen "
    "where {boards}",
    "distinct parents": "select distinct board.kind from board join topic on board = board.id where {few}",
    # Subqueries
    "the newest": "select id from topic where created = (select max(created) from topic where {topics})",
    "after a row": "select id from topic where created > (select created from topic where id = {top})",
    "near the newest": "select id from topic where created > (select max(created) from topic) - {limit}",
    "several ends": "select (select min(created) from topic), (select max(id) from label), "
    "(select count(*) from board)",
    "span": "select max(created) - min(created) from topic where board = {board}",
    "exists": "select exists(select 1 from topic where {topics})",
    "exists in a join": "select exists(select 1 from board join topic on board = board.id "
    "where not exists(select 1 from label where topic = topic.id))",
    "page beside a row": "select id, created from topic where author = (select author from topic where id = {top}) "
    "and id not in (select topic from label) {page}",
    "exists with a function's test": "select exists(select 1 from topic where {topics} and views % 2 = 0)",
    "guarded by exists": "select id from board where {boards} and exists(select 1 from topic where {topics})",
    "exists as a result": "select id, exists(select 1 from topic where board = board.id) from board where {boards}",
    "exists in a case": "select id, case when exists(select 1 from topic where board = board.id and {topics}) "
    "then 1 else 0 end from board where {boards}",
    "subquery under a function": "select id, 1 + (select max(created) from topic where board = board.id) "
    "from board where {boards}",
    "subquery in a condition": "select id from board where {boards} "
    "and (select max(created) from topic where board = board.id) > 100",
    "page with a subquery": "select id, 1 + (select count(*) from label where topic = topic.id) "
    "from topic where {topics} {page}",
    # Aggregates, windows and recursion
    "count": "select count(*) from topic",
    "end with a function's test": "select max(created) from topic where {topics} and views % 2 = 0",
    "columns beside an end": "select views, max(id) from topic where board = {board}",
    "conditional sums": "select sum(iif(state = 'open', views, 0)), count(*) filter (where views > 50) "
    "from topic where {few}",
    "distinct count": "select count(distinct author) from topic where {topics}",
    "distinct": "select distinct state from topic",
    "count of distinct values": "select count(*) from (select distinct board from topic)",
    "having": "select author, count(*) from topic where {topics} group by author having count(*) > {limit}",
    "having a key": "select author, sum(views) from topic group by author having author = {author}",
    "first of each": "select * from (select topic.id, row_number() over (partition by board order by created "
    "{direction}, topic.id {direction}) n from topic join board on board.id = board where {boards}) where n <= 3",
    "window in one partition": "select * from (select id, board, rank() over (partition by board order by created) "
    "from topic) where board = {board}",
    "numbered page": "select id, row_number() over (order by id) from topic where {topics} order by id limit {limit}",
    "recursion": "with recursive r(id) as (select {author} union select topic.id from topic join r on "
    "topic.created = r.id) select * from r",
    "recursion through edges": "with recursive r(id) as (select {low} union select topic.id from r "
    "join label on label.id = r.id join topic on topic.id = label.topic) select * from r",
    "tree with two joins": "with recursive r(id) as (select {low} union select topic from label join r using (id)) "
    "select kind from r join topic on created = r.id join board on board.id = board",
    "series joined": "with recursive r(n) as (select 1 union all select n + 1 from r where n < {limit}) "
    "select n, views from r join topic on id = n",
}

SHAPES_IN_A_ROUND = 100


def statements(forum):
    """Yield one question each of some drawn shapes in `STATEMENTS`. No query of the API asks these."""
    chance = forum.chance
    for shape, template in chance.sample(list(STATEMENTS.items()), SHAPES_IN_A_ROUND):
        limit, direction = chance.choice([1, 5, 20]), chance.choice(["", "desc"])
        text = template.format(
            topics=sql_of(forum.on_topics(0, 1, 1, 2)),
            others=sql_of(forum.on_topics(1)),
            few=forum.condition(forum.Topic, chance.choice(["author", "board", "score", "created"]), "=").sql,
            boards=sql_of(forum.on_boards()),
            page=f"order by {chance.choice(['created', 'id'])} {direction}, id, created limit {limit}",
            limit=limit,
            direction=direction,
            less=chance.choice(["<", "<="]),
            greater=chance.choice([">", ">="]),
            low=chance.randrange(forum.size // 20),
            high=forum.size // 2 - chance.randrange(forum.size // 20),
            top=forum.size - 1 - chance.randrange(100),
            author=forum.value("author"),
            board=forum.value("board"),
        )
        yield Question(shape, None, text, " limit " in text.rpartition(")")[2])


def further_questions(forum):
    """Yield one question of each shape that the API can ask, beyond those of `Forum.questions`."""
    Board, Topic, Label = forum.models
    chance, conditions = forum.chance, forum.on_topics(0, 1, 1, 2)
    found, rows = Topic.find(*expressions_of(conditions)), f"from topic where {sql_of(conditions)}"
    ids, limit, low = found.select(Topic.id, Topic.views), chance.choice([1, 5, 20]), chance.randrange(100)

    yield Question("any row", lambda: [(int(found.exists()),)], f"select exists(select 1 {rows})", True)
    sql = f"select count(*) from (select 1 {rows} limit {limit})"
    yield Question("count up to a limit", lambda: [(found.limit(limit).count(),)], sql, True)
    ends = found.select(func.min(Topic.created), func.max(Topic.created))
    yield Question("both ends", ends.all, f"select min(created), max(created) {rows}", True)
    groups = found.group_by(Topic.state).select(Topic.state, func.count())
    yield Question("counts by group", groups.all, f"select state, count(*) {rows} group by state", False)
    groups = found.group_by(Topic.created).select(Topic.created, func.sum(Topic.views)).sort_by(desc(Topic.created))
    sql = f"select created, sum(views) {rows} group by created order by 1 desc limit {limit}"
    yield Question("page of groups", groups.limit(limit).all, sql, True)
    values = found.select(Topic.board, Topic.created).distinct().sort_by(Topic.board, Topic.created).limit(limit)
    sql = f"select distinct board, created {rows} order by 1, 2 limit {limit}"
    yield Question("page of distinct pairs", values.all, sql, True)
    page = ids.sort_by(Topic.board, desc(Topic.created), Topic.id).limit(limit)
    sql = f"select id, views {rows} order by board, created desc, id limit {limit}"
    yield Question("page by two fields", page.all, sql, True)
    page = ids.sort_by(Topic.author, Topic.id).limit(limit)
    yield Question("page with many ties", page.all, f"select id, views {rows} order by author, id limit {limit}", True)

    for shape, test, sql in (
        ("fraction", Topic.created < low + 0.5, f"created < {low + 0.5}"),
        ("negation", ~(Topic.created >= low), f"not created >= {low}"),
        ("null", col(Topic.score).is_null(), "score is null"),
        ("not equal", Topic.state != "open", "state != 'open'"),
        ("not listed", col(Topic.author).not_in([0, 1]), "author not in (0, 1)"),
        ("prefix", col(Topic.state).startswith("sp"), "state glob 'sp*'"),
        ("two fields", Topic.views > Topic.author, "views > author"),
    ):
        yield Question(shape, ids.where(test).all, f"select id, views {rows} and {sql}", False)
        page, order = forum.page(ids.where(test))
        yield Question(f"page of {shape}", page.all, f"select id, views {rows} and {sql} {order}", True)

    newest = ids.where(Topic.created == found.select(func.max(Topic.created)).scalar())
    sql = f"select id, views {rows} and created = (select max(created) {rows})"
    yield Question("the newest", newest.all, sql, False)
    page, order = forum.page(found.left_join(Board).select(Topic.id, Board.kind))
    sql = f"select topic.id, kind from topic left join board on board.id = board where {sql_of(conditions)} {order}"
    yield Question("page with its parents", page.all, sql, True)
    labels = Label.find(Label.topic == Topic.id)
    page, order = forum.page(found.select(Topic.id, labels.select(func.count()).scalar()))
    sql = f"select id, (select count(*) from label where topic = topic.id) {rows} {order}"
    yield Question("page with counts", page.all, sql, True)
    page, order = forum.page(found.where(exists(labels) | (Topic.views > 90)).select(Topic.id, Topic.views))
    sql = f"select id, views {rows} and (exists(select 1 from label where topic = topic.id) or views > 90) {order}"
    yield Question("page where either holds", page.all, sql, True)
    joined = Label.find().join(Topic, on=Label.topic == Topic.id).where(Label.topic < low).select(Label.id, Topic.views)
    sql = f"select label.id, views from label join topic on label.topic = topic.id where label.topic < {low}"
    yield Question("join from a range", joined.all, sql, False)

    few, outer = forum.condition(Topic, chance.choice(["author", "board", "score", "created"]), "="), forum.on_boards()
    unlabelled = Topic.find(few.test, col(Topic.id).not_in(Label.find().select(Label.topic)))
    sql = f"select id, views from topic where {few.sql} and id not in (select topic from label)"
    yield Question("not in a long list", unlabelled.select(Topic.id, Topic.views).all, sql, False)
    boards, Child = Board.find(*expressions_of(outer)), alias(Topic, "child")
    in_use = boards.where(col(Board.id).in_(Topic.find().select(Topic.board))).select(Board.id, Board.kind)
    sql = f"select id, kind from board where {sql_of(outer)} and id in (select board from topic)"
    yield Question("in a long list", in_use.all, sql, False)
    last = Child.find(Child.board == Board.id).select(func.max(Child.id)).scalar()
    joined = boards.join(Topic, on=Topic.id == last).select(Board.id, Topic.views)
    sql = (
        "select board.id, views from board join topic on topic.id = (select max(id) from topic where board = board.id)"
    )
    yield Question("join to a subquery's row", joined.all, f"{sql} where {sql_of(outer)}", False)
