"""Drawn queries, each built twice: with the library and as SQL."""

import operator
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

from rlj_om import alias, asc, desc, exists, func
from tests.support.drawn_tables import FLOAT, FOLDED, INT, TAGS, TEXT, Table, Type

COMPARISONS = {
    "=": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul}
PATTERNS = ["a%", "%b", "_", "%", "A_B", "%\\", "и%", "%a%b%"]


class Term(NamedTuple):
    ours: Any
    sql: str
    type: Type | None = None  # None for a condition


class Source(NamedTuple):
    table: Table
    model: Any  # the table's own, or an alias
    name: str

    def term(self, column):
        return Term(reduce(getattr, column.name.split("__"), self.model), f"{self.name}.{column.name}", column.type)

    @property
    def key(self):
        return self.term(self.table.key)

    @property
    def terms(self):
        return [self.term(column) for column in self.table.columns]


@dataclass
class Case:
    query: Any
    sql: str
    types: list[Type]  # of SQL's columns
    sources: list[Source] = field(default_factory=list)  # if the results are models
    ordered: bool = False
    pageable: bool = False  # after() can continue from its rows


def listed(terms, separator=", "):
    return separator.join(term.sql for term in terms)


def both(conditions):
    return Term(reduce(operator.and_, [term.ours for term in conditions]), listed(conditions, " and "))


class Drawer:
    """Draws one query. `params` holds the constants of its SQL."""

    def __init__(self, tables, random):
        self.tables = tables
        self.random = random
        self.pick = random.choice
        self.params = {}
        self.used = []
        self.subqueries = 3  # how many more it may draw, beside exists()

    def chance(self, probability):
        return self.random.random() < probability

    def several(self, draw, *counts):
        return [draw() for _ in range(self.pick(counts))]

    def source(self, table=None):
        table = table or self.pick(self.tables)
        self.used.append(table.name)
        name = f"{table.name}{len(self.used)}"
        return Source(table, alias(table.model, name) if self.used.count(table.name) > 1 else table.model, name)

    def param(self, value):
        self.params[name := f"p{len(self.params)}"] = value
        return f":{name}"

    def constant(self, like):
        kind = self.pick([INT, FLOAT]) if like.family == "number" and self.chance(0.2) else like
        value = self.pick(kind.values)
        return Term(value, self.param(kind.sql(value)), kind)

    def column(self, scope):
        return self.pick([term for term in self.pick(scope).terms if term.type is not TAGS])

    def term(self, scope):
        term = self.column(scope)
        if term.type is not FOLDED and self.chance(0.12):  # what is computed from such a field has a letter case
            return self.function(term, scope)
        if self.subqueries > 0 and self.chance(0.05):
            return self.scalar(scope)
        if not (term.type.sums and self.chance(0.15)):
            return term
        other = self.pick([t for source in scope for t in source.terms if t.type.sums] + [Term(2, "2", INT)])
        if term.type is other.type is INT and self.chance(0.3):
            return Term(term.ours / other.ours, f"({term.sql} / {other.sql})", INT)
        op = self.pick(list(ARITHMETIC))
        return Term(ARITHMETIC[op](term.ours, other.ours), f"({term.sql} {op} {other.sql})", FLOAT)

    def function(self, term, scope):
        kind, value = term.type, self.pick(term.type.values)
        alike = [t for source in scope for t in source.terms if t.type is kind]
        other = self.pick([self.pick(alike), Term(value, self.param(kind.sql(value)))])
        name = self.pick(["coalesce", "nullif", "case"] + ["abs", "round"] * kind.sums + ["length"] * (kind is TEXT))
        if name == "case":
            test, last = self.condition(scope, self.pick([0, 0, 1])), self.pick([term, Term(None, "null")])
            ours = func.case((test.ours, other.ours), else_=last.ours)
            return Term(ours, f"case when {test.sql} then {other.sql} else {last.sql} end", kind)
        if name == "length":
            return Term(func.length(term.ours), f"length(without_nul({term.sql}))", INT)
        args = [term, other] if name in ("coalesce", "nullif") else [term]
        return Term(getattr(func, name)(*(arg.ours for arg in args)), f"{name}({listed(args)})", kind)

    def subquery(self, outer, like=None):
        """A query of one column, correlated or not: it, its SQL, and the column. With `like`, one of that family."""
        self.subqueries -= 1
        query, sql, scope = self.rows(outer)
        column = self.peer(like, scope) if like else self.column(scope)
        if column is None or (column.type is FOLDED and not like):
            return None
        ties = [source.key for source in scope]
        form = self.pick(["rows", "rows", "distinct", "aggregate", "aggregate", "group"])
        if form == "distinct":
            query, ties = query.distinct(), [column]
        elif form != "rows":
            ties = [self.column(scope)] if form == "group" else []
            column = self.aggregate(scope, column, ["min", "max"] if like else None)
            if ties:
                query, sql = query.group_by(ties[0].ours), f"{sql} group by {ties[0].sql}"
            if self.chance(0.2):
                having = self.test(self.aggregate(scope))
                query, sql = query.having(having.ours), f"{sql} having {having.sql}"
        order = self.order(self.several(lambda: column, 0, 1))
        query = query.select(column.ours).sort_by(*(term.ours for term in order))
        sql = f"select {'distinct ' * (form == 'distinct')}{column.sql} {sql}"
        sql += f" order by {listed(order + ties)}" if order + ties else ""
        if self.chance(0.25):
            limit, offset = self.pick([0, 1, 2, 5]), self.pick([0, 0, 1])
            query, sql = query.limit(limit).offset(offset), f"{sql} limit {limit} offset {offset}"
        return query, sql, column

    def scalar(self, scope):
        if not (drawn := self.subquery(scope)):
            return self.column(scope)
        query, sql, column = drawn
        return Term(query.scalar(), f"({sql})", column.type)

    def on_subquery(self, scope):
        """IN or EXISTS, of a whole query."""
        term = self.column(scope)
        if term.type is INT and self.chance(0.25) and (in_tree := self.in_tree(term)):
            return in_tree
        if not (drawn := self.subquery(scope, term)):
            return self.test(term)
        query, sql, _ = drawn
        test = self.pick([Term(term.ours << query, f"{term.sql} in ({sql})"), Term(exists(query), f"exists ({sql})")])
        return Term(~test.ours, f"not {test.sql}") if self.chance(0.4) else test

    def in_tree(self, term):
        """IN the keys of some rows' descendants or ancestors, with a drawn integer field for each row's parent."""
        source = self.source()
        key, name = source.key, source.name
        columns = [column for column in source.table.columns if column.parent in (None, source.table.name)]
        parents = [other for other in map(source.term, columns) if other.type is INT and other.sql != key.sql]
        if key.type is not INT or not parents:
            return None
        parent, start = self.pick(parents), self.test(self.column([source]))
        method, origin, end = self.pick([("descendants", parent, key), ("ancestors", key, parent)])
        rows = f"from {source.table.name} {name} where"
        first = f"select {end.sql} {rows} {origin.sql} in (select {key.sql} {rows} {start.sql})"
        step = f"select {end.sql} from tree, {source.table.name} {name} where {origin.sql} = tree.reached"
        sql = f"with recursive tree(reached) as ({first} union {step}) select {key.sql} {rows} {key.sql} in tree"
        query = getattr(source.model.find(start.ours), method)(parent.ours).select(key.ours)
        return Term(term.ours << query, f"{term.sql} in ({sql})")

    def compare(self, a, b, op=None):
        op = op or self.pick(["=", *COMPARISONS])
        return Term(COMPARISONS[op](a.ours, b.ours), f"{a.sql} {op} {b.sql}")

    def peer(self, term, scope):
        """A column that the term can be compared with, if there is one."""
        peers = [t for source in scope for t in source.terms if t.type.family == term.type.family]
        return self.pick(peers) if peers else None

    def test(self, term):
        """A condition on one term and constants."""
        form = self.pick(["compare"] * 5 + ["null", "in", "in", "between", "text", "text"])
        if form == "null":
            return self.pick(
                [Term(term.ours == None, f"{term.sql} is null"), Term(term.ours != None, f"{term.sql} is not null")]
            )
        if form == "in":
            items = self.several(lambda: self.constant(term.type), 0, 1, 2, 3, 5) + [Term(None, "null")] * self.chance(
                0.15
            )
            op, word = self.pick([(operator.lshift, "in"), (operator.lshift, "in"), (operator.rshift, "not in")])
            return Term(op(term.ours, [item.ours for item in items]), f"{term.sql} {word} ({listed(items)})")
        value = self.constant(term.type)
        if form == "between":
            high = Term(None, "null") if self.chance(0.1) else self.constant(term.type)
            return Term(term.ours.between(value.ours, high.ours), f"{term.sql} between {value.sql} and {high.sql}")
        if form == "text" and term.type is TEXT and self.chance(0.2):
            pattern = self.pick(PATTERNS)
            return Term(term.ours.like(pattern), f"without_nul({term.sql}) like {self.param(pattern)}")
        if form == "text" and term.type in (TEXT, FOLDED):
            name = self.pick(["startswith", "startswith", "endswith", "contains"])
            return Term(getattr(term.ours, name)(value.ours), f"{name}({term.sql}, {value.sql})")
        return self.compare(term, value)

    def holds(self, tags):
        item = self.pick(["a", "A", "", "ab", "a|b", "why?", "b"])
        found = f"exists (select 1 from json_each({tags.sql}) where value = {self.param(item)})"
        return Term(
            self.pick([tags.ours.contains(item), tags.ours << [item]]), f"iif({tags.sql} is null, null, {found})"
        )

    def condition(self, scope, depth=2):
        form = self.pick(["test"] * 6 + ["fields", "list"] + ["and", "or", "or", "not", "exists"] * (depth > 0))
        if depth and self.subqueries > 0 and self.chance(0.1):
            return self.on_subquery(scope)
        if form in ("and", "or"):
            a, b = self.condition(scope, depth - 1), self.condition(scope, depth - 1)
            return Term(a.ours & b.ours if form == "and" else a.ours | b.ours, f"({a.sql} {form} {b.sql})")
        if form == "not":
            inner = self.condition(scope, depth - 1)
            return Term(~inner.ours, f"not ({inner.sql})")
        if form == "exists":
            return self.exists(scope, depth)
        if form == "list" and (lists := [t for source in scope for t in source.terms if t.type is TAGS]):
            return self.holds(self.pick(lists))
        term = self.term(scope)
        peer = self.peer(term, scope) if form == "fields" else None
        return self.compare(term, peer) if peer else self.test(term)

    def exists(self, scope, depth=2):
        source = self.source()
        if len(scope) > 1 and self.chance(0.3):  # as in SQL, it hides an outer table of its name
            source = source._replace(model=source.table.model)
            scope = [other for other in scope if other.model is not source.model]
        conditions, options, on = self.link(source, scope, depth - 1)
        ours = exists(source.model, *conditions, **options)
        sql = f"exists (select 1 from {source.table.name} {source.name} where {on})"
        return Term(~ours, f"not {sql}") if self.chance(0.35) else Term(ours, sql)

    def link(self, source, scope, depth):
        """How a table is joined: the arguments for the library, and SQL's ON clause."""
        keys = [
            self.compare(child.term(column), parent.key, "=")
            for other in scope
            for child, parent in ((source, other), (other, source))
            for column in child.table.references
            if column.parent == parent.table.name
        ]
        own, drawn = source.table.name, {table.name: self.used.count(table.name) for table in self.tables}
        drawn[own] -= 1
        possible = sum(  # with any table so far, since one that is out of this scope may enclose it
            drawn[column.parent] * (table.name == own) + drawn[table.name] * (column.parent == own)
            for table in self.tables
            for column in table.references
        )
        if len(keys) == possible == 1 and self.chance(0.7):  # the foreign key is implied
            extra = self.several(lambda: self.test(self.column([source])), 0, 1)
            if depth > 0 and self.chance(0.5):
                extra.append(self.exists([*scope, source], depth))
            return [term.ours for term in extra], {}, listed(keys + extra, " and ")
        links = [self.pick(keys)] if keys and self.chance(0.5) else []
        for _ in range(self.pick([0, 0, 1] if links else [1, 1, 1, 2])):
            own = self.term([source])
            if peer := self.peer(own, scope):
                upper = self.peer(own, [source])
                if upper and self.chance(0.12):
                    links += [self.compare(own, peer, self.pick(["<", "<="])), self.compare(upper, peer, ">=")]
                elif self.chance(0.08):
                    links += [self.compare(own, peer, ">="), self.compare(own, self.peer(own, scope), "<")]
                else:
                    links.append(self.compare(*self.random.sample([own, peer], 2), "=" if self.chance(0.85) else None))
        links += self.several(lambda: self.condition(*self.pick([([source], 0), ([*scope, source], depth)])), 0, 0, 1)
        if depth > 0 and self.chance(0.15):
            links.append(self.exists([*scope, source], depth))
        if links and self.chance(0.1):  # the same key in each arm of an OR
            arms = [both([links[0], *map(self.test, map(self.column, ([source], scope)))]) for _ in range(2)]
            links[0] = Term(arms[0].ours | arms[1].ours, f"({listed(arms, ' or ')})")
        links = links or [self.compare(source.key, self.constant(source.key.type))]
        return [], {"on": both(links).ours}, listed(links, " and ")

    def aggregate(self, scope, term=None, names=None):
        term = term or self.term(scope)
        numeric = ["sum", "sum", "avg"] * term.type.sums
        name = self.pick(names or ["rows", "count", "count_distinct", "min", "max", *numeric])
        sql = {"rows": "count(*)", "count_distinct": f"count(distinct {term.sql})"}.get(name, f"{name}({term.sql})")
        kind = term.type if name in ("min", "max") else FLOAT if name in numeric else INT
        ours = func.count() if name == "rows" else getattr(func, name)(term.ours)
        if self.chance(0.2):
            test = self.test(self.column(scope))
            ours, sql = ours.where(test.ours), f"{sql} filter (where {test.sql})"
        return Term(ours, sql, kind)

    def sort_key(self, term):
        way, nulls = self.pick([asc, desc]), self.pick(["", "", "", "first", "last"])
        ours, sql = way(term.ours), f"{term.sql} {way.__name__}"
        return Term(getattr(ours, f"nulls_{nulls}")(), f"{sql} nulls {nulls}") if nulls else Term(ours, sql)

    def order(self, terms):
        """The arguments of sort_by(), and SQL's."""
        return list(map(self.sort_key, terms))

    def rows(self, outer=()):
        """Joins and filters: the query, its SQL from FROM on, and its tables. A subquery may use the `outer` ones."""
        scope = [root := self.source()]
        query, sql = root.model.find(), f"from {root.table.name} {root.name}"
        for _ in range(self.pick([0, 0, 1] if outer else [0, 0, 1, 1, 1, 2, 2, 3])):
            source, left = self.source(), self.chance(0.6)
            conditions, options, on = self.link(source, scope, 0 if outer else 1)
            query = (query.left_join if left else query.join)(source.model, *conditions, **options)
            sql += f" {'left join' if left else 'join'} {source.table.name} {source.name} on {on}"
            scope.append(source)
        if outer:
            where = self.several(lambda: self.condition(scope, 1), 0, 0, 1)
            own = self.pick([self.column(scope), self.pick(scope).key])
            if self.chance(0.65) and (peer := self.peer(own, outer)):
                where.append(self.compare(own, peer, "=" if self.chance(0.8) else None))
        else:
            where = self.several(lambda: (self.exists if self.chance(0.2) else self.condition)(scope), 0, 1, 1, 1, 2)
        sql += f" where {listed(where, ' and ')}" if where else ""
        return query.where(*(term.ours for term in where)), sql, scope

    def write(self):
        """A query, SQL for the keys of the rows that it picks, and their table."""
        query, sql, scope = self.rows()
        if self.chance(0.3):
            order = self.order([self.term(scope)])
            query = query.sort_by(order[0].ours).limit(3)
            sql += f" order by {listed(order + [source.key for source in scope])} limit 3"
        return query, f"select {scope[0].key.sql} {sql}", scope[0].table

    def case(self):
        query, sql, scope = self.rows()
        form = self.pick(["models", "models", "models", "select", "distinct", "group", "group"])
        ties = [source.key for source in scope]
        sortable = self.several(lambda: self.term(scope), 3)
        if form == "models":
            selected = [term for source in scope for term in source.terms]
        elif form == "group":
            ties = self.several(lambda: self.pick([self.term(scope), self.pick(scope).key]), 0, 1, 1, 2)
            selected = sortable = ties + self.several(lambda: self.aggregate(scope), 1, 2, 3)
            if ties:
                query, sql = query.group_by(*(term.ours for term in ties)), f"{sql} group by {listed(ties)}"
            if self.chance(0.4):
                having = self.test(self.pick([*ties, self.aggregate(scope)]))
                query, sql = query.having(having.ours), f"{sql} having {having.sql}"
        else:
            selected = self.several(lambda: self.term(scope), 1, 2, 3)
            if form == "distinct":
                query, ties, sortable = query.distinct(), selected, selected
        if form != "models":
            query = query.select(*(term.ours for term in selected))
        order, paged = self.order(self.several(lambda: self.pick(sortable), 0, 1, 1, 2)), self.chance(0.45)
        query = query.sort_by(*(term.ours for term in order))
        sql += f" order by {listed(order + ties)}" if order + ties else ""
        if paged:
            limit, offset = self.pick([0, 1, 1, 2, 3, 5, 20]), self.pick([0, 0, 0, 1, 4])
            query, sql = query.limit(limit).offset(offset), f"{sql} limit {limit} offset {offset}"
        sql = f"select {'distinct ' * (form == 'distinct')}{listed(selected)} {sql}"
        types, sources = [term.type for term in selected], scope if form == "models" else []
        computable = form != "select" and (form != "models" or "select" not in listed(order))  # from a result
        return Case(query, sql, types, sources, bool(order or paged), computable and not paged)

    def relation(self, owner, depth=1):
        """A relation of a table to include, its name, the SQL for one owner's key, and what it includes in turn."""
        ups = [(column.parent, f"up_{column.name}", column) for column in owner.references]
        downs = [
            (child.name, f"down_{child.name}_{column.name}", column)
            for child in self.tables
            for column in child.references
            if column.parent == owner.name
        ]
        if not ups + downs:
            return None
        target, name, column = self.pick(ups + downs)
        table = next(table for table in self.tables if table.name == target)
        source, related = Source(table, table.model, "T"), getattr(owner.model, name)
        many = name.startswith("down")
        link = f"T.{column.name} = :key" if many else f"T.id = (select {column.name} from {owner.name} where id = :key)"
        where = self.several(lambda: self.condition([source], 0), 0, 1)
        order = self.order(self.several(lambda: self.column([source]), 0, 1, 2)) if many else []
        related = related.where(*(term.ours for term in where)).sort_by(*(term.ours for term in order))
        sql = f"select * from {target} T where {listed([Term(None, link), *where], ' and ')}"
        sql += f" order by {listed([*order, source.key])}"
        if many and self.chance(0.5):
            limit = self.pick([0, 1, 2])
            related, sql = related.limit(limit), f"{sql} limit {limit}"
        nested = self.relation(table, depth - 1) if depth and self.chance(0.5) else None
        return Included(related.include(nested.related) if nested else related, name, sql, owner, table, nested)


class Included(NamedTuple):
    related: Any
    name: str
    sql: str
    owner: Table
    target: Table
    nested: "Included | None"
