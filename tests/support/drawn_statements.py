"""Small tables, and random statements over them whose answers do not depend on the order in which rows are read."""

import sqlite3
from datetime import date, datetime
from decimal import Decimal

from rlj_om import Field, Rollup

TEXTS = ["a", "A", "ab", "b", "", "2", "é", "a%", "it's"]
DAYS = [date(2026, 1, 31), date(2026, 2, 1), date(2026, 2, 28), date(2025, 12, 1)]
MOMENTS = [
    datetime(2026, 1, 31),
    datetime(2026, 1, 31, 0, 0, 0, 5),
    datetime(1969, 7, 20, 20, 17),
    datetime(2026, 2, 1, 9),
]
# Quarters, which floats hold exactly, so that SQLite's own arithmetic is an oracle for Decimals.
AMOUNTS = [Decimal(text) for text in ("0.00", "0.25", "1.50", "-2.75", "2.00", "10.00", "9.50")]
QUOTED = {"text": TEXTS, "date": DAYS, "moment": MOMENTS}
SHARED = {"n": "int", "d": "decimal", "x": "float", "t": "text", "day": "date", "at": "moment", "flag": "int"}
COLUMNS = {
    "shop": {"id": "int", **SHARED},
    "sale": {"id": "int", "shopid": "int", **SHARED},
    "line": {"saleid": "int", "pos": "int", **SHARED},
}
LINKS = [
    ("id", "shopid"),
    ("id", "saleid"),
    ("n", "n"),
    ("t", "t"),
    ("d", "d"),
    ("d", "n"),
    ("id", "n"),
    ("day", "day"),
]


def tables(db, random):
    """The models, and a SQLite database with the same rows."""

    class Shared(db.base()):
        n: int | None = Field(index=True)
        d: Decimal | None = Field(index=True)
        x: float | None
        t: str | None = Field(index=True)
        day: date | None = Field(index=True)
        at: datetime | None = Field(index=True)
        flag: bool

    class Shop(Shared, index=True):
        id: int = Field(primary_key=True)

    class Sale(Shared, index=True):
        id: int = Field(primary_key=True)
        shopid: int | None = Field(foreign_key=Shop.id)

        class Meta:
            indexes = [("shopid", "n"), ("flag", "-at")]
            rollups = [Rollup(by="shopid", sum=("d", "n")), Rollup(by="t", sum="d"), Rollup(by=(), sum="d")]

    class Line(Shared, index=True):
        saleid: int = Field(foreign_key=Sale.id)
        pos: int

        class Meta:
            composite_key = ("saleid", "pos")

    def shared():
        pools = {"n": range(-1, 7), "d": AMOUNTS, "x": [0.5, -1.25, 2.0, 3.0], "t": TEXTS, "day": DAYS, "at": MOMENTS}
        values = {name: random.choice(pool) if random.random() < 0.8 else None for name, pool in pools.items()}
        return {**values, "flag": random.random() < 0.5}

    rows = {
        Shop: [{"id": n, **shared()} for n in range(9)],
        Sale: [{"id": n, "shopid": random.choice([None, *range(7)]), **shared()} for n in range(16)],
        Line: [{"saleid": random.randrange(13), "pos": n, **shared()} for n in range(20)],
    }
    sqlite = sqlite3.connect(":memory:")
    declared = {"int": "integer", "decimal": "real", "float": "real", "text": "text", "date": "text", "moment": "text"}
    for (model, own), (name, columns) in zip(rows.items(), COLUMNS.items(), strict=True):
        model.add([model(**row) for row in own])
        sqlite.execute(f"create table {name} ({', '.join(f'{c} {declared[kind]}' for c, kind in columns.items())})")
        values = [[str(row[c]) if isinstance(row[c], Decimal | date) else row[c] for c in columns] for row in own]
        sqlite.executemany(f"insert into {name} values ({', '.join('?' * len(columns))})", values)
    return list(rows), sqlite


class Drawer:
    """A scope is a dict of kinds by qualified column."""

    def __init__(self, random):
        self.random = random
        self.pick = random.choice
        self.names = 0
        self.tables = dict(COLUMNS)
        self.plain = random.random() < 0.5  # keep to what the planner may take

    def chance(self, share):
        return self.random.random() < share

    def fancy(self, share):
        return not self.plain and self.chance(share)

    def statement(self):
        text = ""
        if self.chance(0.15):
            inner, columns = self.derived({}, 1)
            text, self.tables["common"] = f"with common as ({inner}) ", columns
        kinds = self.kinds()
        return text + self.select({}, kinds, 2, top=True)

    def kinds(self):
        return [
            self.pick(["int", "int", "decimal", "text", "date", "moment", "float"])
            for _ in range(self.random.randint(1, 3))
        ]

    def derived(self, outer, depth):
        """It has the columns that joins look for."""
        columns = {name: {**SHARED, "id": "int"}[name] for name in ("id", "n", self.pick(["t", "d", "day"]))}
        return self.select(outer, list(columns.values()), depth, list(columns)), columns

    def select(self, outer, kinds, depth, names=(), top=False):
        text = self.core(outer, kinds, depth, names)
        if self.fancy(0.15):
            text += f" {self.pick(['union', 'union all', 'intersect', 'except'])} {self.core(outer, kinds, depth - 1)}"
        if self.chance(0.35 if top else 0.15):
            ways = ["", " desc"] + ([] if self.plain else [" nulls last", " desc nulls first"])
            positions = self.random.sample(range(1, len(kinds) + 1), len(kinds))
            text += " order by " + ", ".join(f"{number}{self.pick(ways)}" for number in positions)
            text += self.pick(["", " limit 3", " limit 4 offset 2", " limit 1"])
        return text

    def core(self, outer, kinds, depth, names=()):
        sources, own = self.sources(outer, depth)
        scope = {**outer, **own}
        tests = [self.condition(scope, depth) for _ in range(self.pick([0, 1, 1, 2]))]
        tests += [self.link(outer, own)] if outer and self.chance(0.8) else []
        rest = f" where {' and '.join(tests)}" if tests else ""
        if self.chance(0.3):
            keys = {name: own[name] for name in self.random.sample(list(own), self.pick([0, 1, 1, 2]))}
            results = [
                self.column(keys, kind) if kind in keys.values() else self.aggregate(own, kind) for kind in kinds
            ]
            results[-1] = self.aggregate(own, kinds[-1]) if self.chance(0.6) else results[-1]
            rest += f" group by {', '.join(keys)}" if keys else ""
            rest += f" having {self.aggregate(own, self.pick(['int', 'decimal']))} > 1" if self.chance(0.3) else ""
        else:
            results = [self.value(own, kind, depth, scope) for kind in kinds]
            if self.fancy(0.15):
                results[-1] = self.window(own, kinds[-1])
        results = [f"{result} as {name}" for result, name in zip(results, names, strict=True)] if names else results
        return f"select {'distinct ' * self.chance(0.15)}{', '.join(results)} from {sources}{rest}"

    def sources(self, outer, depth):
        text, scope = "", {}
        for _ in range(self.pick([1, 1, 2, 2, 3] if depth > 1 else [1, 1, 1, 2])):
            self.names += 1
            alias, table = f"t{self.names}", self.pick(list(self.tables))
            columns = self.tables[table]
            if depth > 0 and self.chance(0.15):
                inner, columns = self.derived({}, depth - 1)
                table = f"({inner})"
            own = {f"{alias}.{name}": kind for name, kind in columns.items()}
            if scope:
                join = self.pick(["right join", "full join"]) if self.fancy(0.2) else self.pick(["join", "left join"])
                extra = f" and {self.condition({**scope, **own}, 0)}" if self.chance(0.3) else ""
                text += f" {join} {table} {alias} on {self.link(scope, own)}{extra}"
            else:
                text = f"{table} {alias}"
            scope |= own
        return text, scope

    def link(self, left, right):
        pairs = [(a, b, (a.partition(".")[2], b.partition(".")[2])) for a in left for b in right]
        found = [(a, b) for a, b, names in pairs if names in LINKS or names[::-1] in LINKS]
        keyed = [(a, b) for a, b in found if a.endswith("id") and b.endswith("id")]
        return "{} = {}".format(*self.pick(keyed if keyed and self.chance(0.6) else found))

    def column(self, scope, kind):
        found = [name for name, own in scope.items() if own == kind]
        return self.pick(found) if found else self.constant(kind)

    def constant(self, kind):
        if self.chance(0.04):
            return "null"
        if kind in QUOTED:
            return "'" + str(self.pick(QUOTED[kind])).replace("'", "''") + "'"
        return str(self.random.randint(-1, 6) if kind == "int" else self.pick(AMOUNTS))

    def value(self, own, kind, depth, scope=None):
        def column():
            return self.column(own, kind)

        if kind == "decimal" and self.chance(0.25):
            other = self.pick([column(), self.column(own, "int"), self.constant(kind)])
            return f"({column()} {self.pick('+-*')} {other})"
        if not self.fancy(0.35):
            return column()
        if depth > 0 and self.chance(0.25):
            sources, inner = self.sources({}, 0)
            return f"(select {self.aggregate(inner, kind)} from {sources} where {self.link(scope or own, inner)})"
        choices = [
            f"coalesce({column()}, {self.constant(kind)})",
            f"case when {self.condition(own, 0)} then {column()} else {self.constant(kind)} end",
            f"nullif({column()}, {self.constant(kind)})",
            f"max({column()}, {column()})",
        ]
        own_choices = {
            "int": [f"({column()} {self.pick('+*/%')} {column()})", f"length({self.column(own, 'text')})"],
            "text": [f"upper({column()})", f"({column()} || {self.column(own, 'int')})"],
            "moment": [f"datetime({column()}, '-9 hours')"],
            "date": [f"date({column()}, '+1 day')"],
        }
        return self.pick(choices + own_choices.get(kind, [f"abs({column()})", f"round({column()})", f"(- {column()})"]))

    def aggregate(self, scope, kind):
        value = self.value(scope, kind, 0)
        if not any(name in value for name in scope):
            return "max(null)" if kind != "int" else "count(*)"
        choices = [f"min({value})", f"max({value})"] + [f"sum({value})"] * 2 * (kind not in QUOTED)
        if kind == "int":
            choices += ["count(*)", f"count({self.pick(['', 'distinct '])}{self.pick(list(scope))})"]
        text = self.pick(choices)
        text += f" filter (where {self.condition(scope, 0)})" if self.fancy(0.2) else ""
        return f"coalesce({text}, {self.constant(kind)})" if self.chance(0.15) else text

    def window(self, scope, kind):
        function = "sum" if kind in ("int", "decimal") else "min"
        frame = self.pick(["", " groups between 2 preceding and 1 preceding", " groups 1 preceding exclude group"])
        keys = self.random.sample(list(scope), 2)
        return f"{function}({self.column(scope, kind)}) over (partition by {keys[0]} order by {keys[1]}{frame})"

    def condition(self, scope, depth):
        name = self.pick(list(scope)[-16:])
        kind, no = scope[name], "not " * self.chance(0.25)
        if self.chance(0.2):
            parts = [self.condition(scope, depth) for _ in range(2)]
            return f"{no}({self.pick([' or ', ' or ', ' and ']).join(parts)})"
        if depth > 0 and self.chance(0.3):
            if self.chance(0.5):
                return f"{no}exists ({self.core(scope, ['int'], depth - 1)})"
            return f"{name} {no}in ({self.select(self.pick([{}, {}, scope]), [kind], depth - 1)})"
        other = self.pick(["int", "decimal", "float"]) if kind not in QUOTED and self.chance(0.3) else kind
        constants = [self.constant(self.pick(["int", "text"]) if self.chance(0.05) else other) for _ in range(3)]
        sign = self.pick(["=", "=", "<>", "<", "<=", ">", ">="])
        choices = [
            f"{name} {sign} {constants[0]}",
            f"{constants[0]} {sign} {name}",
            f"{self.value(scope, kind, depth)} {sign} {self.column(scope, other)}",
            f"{name} is {no}{self.pick(['null', 'null', constants[0]])}",
            f"{name} {no}in ({', '.join(constants[: self.random.randrange(4)])})",
            f"{name} {no}between {constants[0]} and {constants[1]}",
        ]
        return self.pick(choices + [f"{name} {no}like '{self.pick(['a%', '_', '%b'])}'"] * (kind == "text"))
