"""An issue tracker with seeded rows, and the same rows in SQLite."""

import random
import sqlite3
from datetime import timedelta
from decimal import Decimal
from types import SimpleNamespace

from rlj_om import Field, Rel, relation


def tracker(db, seed=1, issues=40):
    """Its models, with `sql` to ask SQLite. Durations are in seconds there."""
    Base, draw = db.base(), random.Random(seed)

    class User(Base):
        id: int = Field(primary_key=True)
        name: str = Field(index=True)
        bossid: int | None = Field(default=None, foreign_key="User.id")
        boss: Rel["User | None"] = relation()
        reports: Rel[list["User"]] = relation()
        issues: Rel[list["Issue"]] = relation()

    class Label(Base):
        id: int = Field(primary_key=True)
        name: str = Field(index=True)
        issues: Rel[list["Issue"]] = relation(through="Tagging")

    class Issue(Base):
        id: int = Field(primary_key=True)
        title: str = Field(index=True)
        points: int | None = Field(default=None, index=True)
        cost: Decimal = Decimal(0)
        took: timedelta | None = None
        assigneeid: int | None = Field(default=None, foreign_key="User.id")
        assignee: Rel[User | None] = relation()
        labels: Rel[list[Label]] = relation(through="Tagging")

    class Tagging(Base):
        issueid: int = Field(foreign_key="Issue.id")
        labelid: int = Field(foreign_key="Label.id")

        class Meta:
            composite_key = ("issueid", "labelid")

    def maybe(value):
        return value if draw.random() < 0.75 else None

    rows = {
        User: [(n, draw.choice("abc"), maybe(draw.randrange(n)) if n else None) for n in range(8)],
        Label: [(n, draw.choice(["bug", "docs", "ux"])) for n in range(5)],
        Issue: [
            (n, draw.choice("xyzé"), maybe(draw.randrange(5)), draw.randrange(40) / 4, maybe(draw.randrange(900)), who)
            for n in range(issues)
            for who in [maybe(draw.randrange(6))]
        ],
        Tagging: [(n, label) for n in range(issues) for label in draw.sample(range(4), draw.randrange(4))],
    }
    oracle = sqlite3.connect(":memory:")
    for model, values in rows.items():
        names = list(model.model_fields)
        model.add([model(**dict(zip(names, row, strict=True))) for row in values])
        oracle.execute(f"create table {model.__name__} ({', '.join(names)})")
        oracle.executemany(f"insert into {model.__name__} values ({', '.join('?' * len(names))})", values)

    def sql(text, *values):
        return [row[0] if len(row) == 1 else row for row in oracle.execute(text, values)]

    return SimpleNamespace(User=User, Label=Label, Issue=Issue, Tagging=Tagging, sql=sql, draw=draw)
