"""An issue tracker. A few people have most of the issues, and a few labels and rate limits most of the use."""

import random
from datetime import timedelta

LABELS = 30
ROWS_PER_USER = 40
PAGE = 50
BATCH = 1000


def skewed(chance, count):
    """Draw a number below `count`, where the low ones are much the likeliest."""
    return int(count * chance.random() ** 3)


def tables(issues):
    """Return the rows of each table, parents first."""
    chance, users = random.Random(1), issues // ROWS_PER_USER
    return {
        "Person": [{"id": n, "name": f"person {n}"} for n in range(users)],
        "Label": [{"id": n, "name": f"label {n}"} for n in range(LABELS)],
        "Issue": [
            {
                "id": n,
                "assigneeid": skewed(chance, users),
                "score": chance.randrange(issues),
                "took": timedelta(seconds=chance.randrange(100_000)),
                "tags": [],
            }
            for n in range(issues)
        ],
        "Tagging": [
            {"issueid": n, "labelid": label}
            for n in range(issues)
            for label in sorted({skewed(chance, LABELS) for _ in range(2)})
        ],
    }
