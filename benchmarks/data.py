"""The rows that every benchmark uses."""

import itertools
import random
from decimal import Decimal

WORDS = ["Car", "Dress", "Туфельки", "Bicycle", "Lamp", "Kettle", "Notebook", "Garden chair"]


def clients(count):
    return ({"id": n, "name": f"Client {n}"} for n in range(1, count + 1))


def orders(count, client_count, seed=1, hot_share=0.0):
    """A fifth of the clients have no order, and a few have hundreds. `hot_share` of the orders go to client 1."""
    chance = random.Random(seed)
    buyers = [n for n in range(1, client_count + 1) if n % 5]
    chance.shuffle(buyers)
    weights = list(itertools.accumulate(rank**-0.5 for rank in range(1, len(buyers) + 1)))
    for n in range(1, count + 1):
        owner = buyers[n - 1] if n <= len(buyers) else chance.choices(buyers, cum_weights=weights)[0]
        yield {
            "id": n,
            "clientid": 1 if chance.random() < hot_share else owner,
            "name": f"{chance.choice(WORDS)} {n}",
            "total": Decimal(chance.randrange(100, 100_000)).scaleb(-2),
        }


def sample(count, highest, seed=2):
    return random.Random(seed).choices(range(1, highest + 1), k=count)


def load(model, rows):
    rows = iter(rows)
    while batch := list(itertools.islice(rows, 20_000)):
        model.add([model(**row) for row in batch])
