"""Drawn texts and searches, with SQLite's FTS5 as the oracle. It is given the stems that Snowball makes."""

import sqlite3
from itertools import accumulate

import Stemmer

from rlj_om import Field
from tests.support.lookup_tables import model

_ROOTS = ["crash", "connect", "report", "print", "load", "start", "fail", "render", "export", "click", "count", "paint"]
VOCABULARY = [*_ROOTS, *(f"{first}{second}k" for first in ("ba", "co", "du", "fi") for second in ("l", "n", "r", "s"))]
_SHARES = list(accumulate(1 / rank for rank in range(3, len(VOCABULARY) + 3)))
_STEMMER = Stemmer.Stemmer("english")
TITLE_WEIGHT = 3


def issue_model(db, base=None, meta=None):
    return model(
        db,
        base or db.base(),
        "Issue",
        meta,
        title=(str, Field(default="", full_text_search=True, weight=TITLE_WEIGHT)),
        body=(str | None, Field(default=None, full_text_search=True)),
        project=(int, Field(default=0, index=True)),
        state=(str | None, Field(default=None)),
    )


def draw_text(random, most):
    words = random.choices(VOCABULARY, cum_weights=_SHARES, k=random.randint(1, most))
    return " ".join(random.choice([word, word, word + "s", word.upper(), word + "ing"]) for word in words)


def draw_issue(random):
    body = draw_text(random, 25) if random.random() < 0.9 else None
    state = random.choice(["open", "closed", None])
    return {"title": draw_text(random, 4), "body": body, "project": random.randrange(8), "state": state}


def _stems(text):
    return " ".join(_STEMMER.stemWords((text or "").lower().split()))


def draw_search(random):
    """Return a search as a user would type it, whether its last word is a prefix, and the same in FTS5's syntax."""
    a, b, c = random.sample(VOCABULARY, 3)
    return random.choice(
        [
            (f"{a}s", False, a),
            (f"{a}, {b.upper()}ING!", False, f"{a} {b}"),
            (f'"{a} {b}s"', False, f'"{a} {b}"'),
            (f"{a} -{b}", False, f"{a} NOT {b}"),
            (f'{a} -"{b} {c}"', False, f'{a} NOT "{b} {c}"'),
            (f"{a} or {b}", False, f"{a} OR {b}"),
            (f"{a} {b} OR {c}", False, f"({a} {b}) OR {c}"),
            (a[:2], True, f"{a[:2]}*"),
            (f"{a} {b[:3]}", True, f"{a} {b[:3]}*"),
        ]
    )


class Fts5:
    """Some issues in SQLite."""

    def __init__(self, issues):
        self.sqlite = sqlite3.connect(":memory:")
        self.sqlite.execute("create virtual table issue using fts5(title, body)")
        rows = [(issue.id, _stems(issue.title), _stems(issue.body)) for issue in issues]
        self.sqlite.executemany("insert into issue (rowid, title, body) values (?, ?, ?)", rows)

    def ranked(self, match):
        """Return the keys of the matching issues, the best first."""
        query = f"select rowid from issue(?) order by bm25(issue, {TITLE_WEIGHT}, 1), rowid"
        return [key for (key,) in self.sqlite.execute(query, [match])]

    def close(self):
        self.sqlite.close()
