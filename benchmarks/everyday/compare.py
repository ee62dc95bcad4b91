"""The everyday calls beside redis-om and SQLAlchemy, and again on more rows, with answers checked equal."""

import statistics
from collections import defaultdict
from contextlib import ExitStack

from benchmarks.everyday import data
from benchmarks.everyday.work import WORK
from benchmarks.report import ms, ratio, table
from benchmarks.runner import EXCLUSIVE, Runner, start_redis
from tests.support.postgres import postgres

OURS = ("search", EXCLUSIVE, "buckets")
PEERS = {"redis-om": "stock", "PostgreSQL": "alchemy"}


def main(shops, rounds, growth, only):
    entrants = [(name, shops) for name in (*OURS, *PEERS)]
    entrants += [(name, shops * growth) for name in (*OURS, "PostgreSQL") if growth > 1]
    with ExitStack() as running:
        runners = {}
        for name, size in entrants:
            url = running.enter_context(postgres()) if name == "PostgreSQL" else start_redis(running, name).url
            options = [True] if name == EXCLUSIVE else []
            session = ("benchmarks.everyday.work", PEERS.get(name, "ours"), url, size, *options)
            runners[name, size] = running.enter_context(Runner(*session))
        for loading in [runner.begin("load") for runner in runners.values()]:
            loading.result()
        times = {work: _timed(runners, work, rounds) for work in WORK if not only or work.name in only}

    lines = []
    for work, spent in times.items():
        best = min(spent[peer, shops] for peer in PEERS if (peer, shops) in spent)
        cells = [ms(spent[name, shops]) if (name, shops) in spent else "" for name in (*PEERS, *OURS)]
        lines.append([work.words, *cells, *(ratio(best / spent[name, shops]) for name in OURS)])
    header = ["Call", *(f"{name}, ms" for name in (*PEERS, *OURS)), *(f"{name}, times faster" for name in OURS)]
    sizes = f"{shops:,} parents and {shops * data.SALES_PER_SHOP:,} children"
    table(f"{sizes}, with writes and a cache's traffic before each read (median of {rounds})", header, lines)
    if growth > 1:
        lines = [
            [work.words, *(ratio(spent[name, shops * growth] / spent[name, shops]) for name in OURS)]
            for work, spent in times.items()
        ]
        table(f"How many times as long a call takes with {growth} times the rows", ["Call", *OURS], lines)


def _timed(runners, work, rounds):
    """The contestants take turns. The first round opens connections and fills caches, and is not counted."""
    times = defaultdict(list)
    for round_ in range(rounds + 1):
        digests = defaultdict(dict)
        for (name, size), runner in runners.items():
            if result := runner.begin("measure", work.name, round_).result():
                times[name, size].append(result[0])
                digests[size][name] = result[1]
        if any(len(set(answers.values())) > 1 for answers in digests.values()):
            raise SystemExit(f"The contestants disagree on {work.name}: {dict(digests)}")
    return {entrant: statistics.median(values[1:]) for entrant, values in times.items()}
