"""Random statements about SQLite's finer rules: collations, names, join keywords and how numbers are written."""

import json
import sqlite3
from datetime import date, datetime, time
from decimal import Decimal

from rlj_om import Field

TEXTS = ["a", "A", "ab", "aB", "b", "B", "", "2", "02"]
VALUES = {
    "exact": TEXTS,
    "folded": TEXTS,
    "n": [0, 2, 3],
    "cost": [Decimal(text) for text in ("19", "2.50", "0.5", "4.00", "-2")],  # floats hold each exactly
    "clock": [time(0), time(9), time(9, 30), time(23, 59, 59, 5)],
    "day": [date(2026, 3, 4), date(2025, 12, 31)],
    "at": [datetime(2026, 3, 4), datetime(2026, 3, 4, 23, 30)],
}
DECLARED = "exact text, folded text collate nocase, n integer, cost numeric, clock text, day text, at text"
# Text that is no value of the field's type, or is one written in full.
BOUNDS = {
    "clock": ["24:00", "24:00:00", "09", "0930", "9:30", "25", "", "noon", "09:30:00", "09:60"],
    "day": ["2026", "2026-03", "20260304", "2026-W10-3", "2026-02-30", "2026-03-04", "z"],
    "at": ["2026", "20260304", "2026-03-04 25:00", "2026-13-01", "2026-03-04 23:30:00", ""],
}
# What a list may hold that is compared with a field: its values, other spellings of them, and other types.
LISTED = {
    "id": [2, 3, "3", "03", " 2", "2.0", 2.0, 2.5, "a", None],
    "exact": [*TEXTS, 2, 2.0, None],
    "folded": [*TEXTS, 2, None],
    "day": [*BOUNDS["day"], "2025-12-31", "2026-03-04 00:00:00", 2026, None],
    "at": [*BOUNDS["at"], "2026-03-04", "2026-03-04 00:00:00", "2026-03-04T23:30", "2026-03-04 23:30:00.000", None],
}
JOINS = ["join", "inner join", "cross join", "left join", "outer left join", "right join", "left right join"]


def tables(db, random):
    """Return the models `One` and `Two`, and a SQLite database with the same rows."""

    class Shared(db.base()):
        id: int = Field(primary_key=True)
        exact: str | None = Field(index=True)
        folded: str | None = Field(index=True, case_sensitive=False)
        n: int | None
        cost: Decimal | None
        clock: time | None = Field(index=True)
        day: date | None = Field(index=True)
        at: datetime | None

    class One(Shared, index=True):
        pass

    class Two(Shared, index=True):
        pass

    sqlite = sqlite3.connect(":memory:")
    for model in (One, Two):
        sqlite.execute(f"create table {model.__name__} (id integer primary key, {DECLARED})")
        rows = [
            {"id": key, **{name: random.choice([*pool, *pool, None]) for name, pool in VALUES.items()}}
            for key in random.sample(range(16), 12)
        ]
        model.add([model(**row) for row in rows])
        texts = [[None if value is None else str(value) for value in row.values()] for row in rows]
        sqlite.executemany(f"insert into {model.__name__} values (?, ?, ?, ?, ?, ?, ?, ?)", texts)
    return [One, Two], sqlite


class Drawer:
    """Its statements give keys, counts and text made of numbers, since any spelling may stand for a group of texts."""

    def __init__(self, random):
        self.pick = random.choice

    def statement(self):
        return self.pick([*[self.joined] * 3, *[self.listed] * 2, self.grouped, self.written, self.named])()

    def joined(self):
        left, right = self.source("one"), self.source("two")
        return self.pick(
            [
                f"select a.id from {left} a where {self.condition('a')}",
                f"select a.id, b.id from {left} a {self.pick(JOINS)} {right} b on {self.condition('ab')}",
                f"select a.id from {left} a where exists (select 1 from {right} b where {self.condition('ab')})",
                f"select a.id, b.id from {left} a {self.pick(JOINS)} {right} b using ({self.text_column()})",
                f"select a.id, b.key from {left} a {self.pick(['left natural', 'natural', 'full natural outer'])} join"
                f" (select id as key, {self.text('c')} as {self.text_column()} from two c) b",
            ]
        )

    def listed(self):
        """Compare a field with values that no table gives."""
        field, sign, no = self.pick(list(LISTED)), self.sign(), self.pick(["", "", "", "not "])
        values = [self.pick(LISTED[field]) for _ in range(self.pick([1, 1, 1, 2]))]
        each, column = f"json_each('{json.dumps(values)}')", f"a.{field}"
        value = self.pick(["value"] * 4 + ["+value", "cast(value as text)", "cast(value as numeric)", "lower(value)"])
        pairs = ", ".join(f"(json_extract('{json.dumps(item)}', '$'), {self.pick([0, 2, 3])})" for item in values)
        rows = f"select {value} from {each}"
        test = self.pick(
            [
                f"{column} in ({rows})",
                f"{column} in ({rows} union all select n from two where id = 3)",
                f"({column}, n) in (values {pairs})",
                f"({column}, n) {sign} (select {value}, 2 from (select '{json.dumps(values)}' ->> 0 as value))",
                f"(a.folded, n) in (({self.constant()}, 2), ({self.constant()}, 0))",
                f"(a.exact, n) between ({self.constant()}, 2) and ({self.constant()}, 0)",
                f"exists (select 1 from {each} where {value} {sign} {column})",
            ]
        )
        operator = self.pick(["intersect", "except"])
        return self.pick(
            [f"select a.id from {self.source('one')} a where {no}({test})"] * 3
            + [
                f"select key, a.id from {each} {self.pick(JOINS)} one a on {column} {sign} {value}",
                f"select key, a.id from {each} {self.pick(JOINS)} one a on ({value}, 1) = ({column}, 1)",
                f"select count(*) from ({rows} {operator} select {field} from one)",
                f"select count(*) from (select {field} from two where id < 2 {operator} select {field} from one)",
            ]
        )

    def grouped(self):
        first, second = self.text("a"), self.text("b")
        operator = self.pick(["union", "intersect", "except"])
        function = self.pick(["min", "max"])
        return self.pick(
            [
                f"select count(*), min(id) from one a group by {first} || '', {self.text('a')}",
                f"select count(distinct {first}), lower({function}({first})) from one a",
                f"select count(*) from (select distinct {first} from one a)",
                f"select count(*) from (select {first} from one a {operator} select {second} from two b)",
                f"select id from one a order by {first}, id limit 7 -- in order",
                f"select id, rank() over (order by {first}) from one a",
                f"select id from one a group by id having {function}({first}) {self.sign()} {self.text('a')}",
                f"select id from one a group by id having {function}({first}) {self.sign()} {self.constant()}",
            ]
        )

    def written(self):
        number = self.number(2)
        form = self.pick(["'x' || {}", "typeof({})", "cast({} as text)", "json_array({})", "printf('%s', {})"])
        return self.pick(
            [
                f"select id, {form.format(number)} from one",
                f"select id, {form.format('v')} from (select id, {number} as v from one)",
                f"select n, {form.format(f'sum({number})')} from one group by n",
                f"select n, {form.format('v')} from (select n, sum({number}) as v from one group by n)",
            ]
        )

    def named(self):
        rowid, table = self.pick(["rowid", "oid", "_rowid_"]), self.pick(["one", "main.one", "MAIN.[one]"])
        common = self.pick(["", "with one as (select id + 1 as id, n from main.one where n > 0) "])
        return common + self.pick(
            [
                f"select id, (select max({rowid}) from two where two.n = one.n) from {table}",
                f"select id from {table} where id in (select {rowid} from main.two where {rowid} > 4)",
                f"select (select count(*) from {table} where main.one.id > 5) from main.one",
                f"select id from two where id in (select id from {table})",
            ]
        )

    def source(self, table):
        columns = f"id, {self.text('s')} as exact, {self.text('s')} as folded, n, clock, day, at"
        derived = f"(select {self.pick(['', 'distinct '])}{columns} from {table} s{self.pick(['', ' limit 99'])})"
        return self.pick([table, table, f"main.{table}", derived])

    def sign(self):
        return self.pick(["=", "=", "=", "<>", "<", "<=", ">", ">=", "is"])

    def text_column(self):
        return self.pick(["exact", "folded"])

    def constant(self):
        return f"'{self.pick(TEXTS)}'"

    def text(self, aliases):
        def column():
            return f"{self.pick(aliases)}.{self.text_column()}"

        wrapped = [
            f"+{column()}",
            f"cast({column()} as text)",
            f"({column()} collate {self.pick(['binary', 'nocase'])})",
            f"(({column()} collate binary) || '')",
            f"({column()} || '')",
            f"coalesce({column()}, {column()})",
            f"{self.pick(['min', 'max', 'nullif'])}({column()}, {self.pick([column(), self.constant()])})",
            f"case when {aliases[0]}.id > 3 then {column()} end",
            f"(select {column()})",
        ]
        return self.pick([column(), self.pick(wrapped)])

    def condition(self, aliases):
        def operand(alias):
            return self.pick([self.text(alias)] * 6 + [self.constant(), f"{alias}.n"])

        first, last = self.pick([aliases, aliases[::-1]])[0], aliases[-1]
        left, right, third = operand(first), operand(aliases.replace(first, "") or last), operand(last)
        field = self.pick(list(BOUNDS))
        moment, low, high = f"{first}.{field}", self.pick(BOUNDS[field]), self.pick(BOUNDS[field])
        return self.pick(["", "", "not "]) + self.pick(
            [f"{left} {self.sign()} {right}"] * 4
            + [
                f"{left} between {right} and {third}",
                f"{left} in ({right}, {third})",
                f"{left} in (select {self.text('c')} from two c where c.id < 7)",
                f"({left}, 1) = ({right}, 1)",
                f"case {left} when {right} then 1 when {third} then 1 else 0 end",
                f"{moment} {self.sign()} '{low}'",
                f"{moment} between '{low}' and '{high}'",
                f"{moment} {self.sign()} {last}.exact",
            ]
        )

    def number(self, depth):
        if not depth:
            return "cost"
        inner, other = self.number(depth - 1), self.pick(["cost", "n", "2", "2.0", "0.5"])
        return self.pick(
            [
                inner,
                f"({inner} {self.pick('+-*')} {other})",
                f"({other} + {inner})",
                f"{self.pick(['abs', 'round', '-'])}({inner})",
                f"{self.pick(['coalesce', 'nullif'])}({inner}, {other})",
                f"iif(id > 5, {inner}, {other})",
            ]
        )
