"""The forum's queries beside PostgreSQL's, with answers checked equal, and again once more tenants have come."""

import statistics
from collections import defaultdict
from contextlib import ExitStack

from benchmarks.report import ms, ratio, table
from benchmarks.runner import OURS, Runner, start_redis
from tests.support import forum
from tests.support.postgres import postgres

PEER = "PostgreSQL"
_LARGE_TENANT_SHARE = 0.7
_OTHER_TENANTS = 30
_ALLOWED_GROWTH, _ALLOWED_MORE_ROWS = 1.2, 20  # in rows read, before a query is said to grow


def main(topics, rounds, growth, only):
    names = only or list(forum.QUERIES)
    large = int(topics * _LARGE_TENANT_SHARE)
    each_other = (topics - large) // _OTHER_TENANTS
    first = {forum.LARGE_TENANT: large, forum.SMALL_TENANT: forum.SMALL_TENANT_TOPICS}
    first |= dict.fromkeys(range(3, 3 + _OTHER_TENANTS), each_other)
    later = dict.fromkeys(range(3 + _OTHER_TENANTS, 3 + _OTHER_TENANTS * growth), each_other)
    with ExitStack() as running:
        urls = {name: start_redis(running, name).url for name in OURS} | {PEER: running.enter_context(postgres())}
        runners = {
            name: running.enter_context(Runner("benchmarks.forum.work", "alchemy" if name == PEER else "ours", url))
            for name, url in urls.items()
        }
        _add_tenants(runners, first)
        times = {name: _timed(runners, name, rounds) for name in names}
        _print_times(f"{topics:,} topics, with a write before each call", times)
        _print_times("The same, with asyncio", {name: _timed(runners, name, rounds, is_async=True) for name in names})
        if later:
            del runners[PEER]
            _print_growth(runners, later, growth, times, rounds)


def _add_tenants(runners, topic_counts):
    for loading in [runner.begin("add_tenants", topic_counts) for runner in runners.values()]:
        loading.result()


def _timed(runners, query, rounds, is_async=False):
    """Return each contestant's seconds. They take turns, and the first round, which fills caches, is not counted."""
    times = defaultdict(list)
    for _ in range(rounds + 1):
        answers = {}
        for name, runner in runners.items():
            seconds, answers[name] = runner.begin("measure", query, is_async).result()
            times[name].append(seconds)
        if any(answer != answers[OURS[0]] for answer in answers.values()):
            raise SystemExit(f"The contestants disagree on {query}: {answers}")
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def _print_times(title, times):
    contestants = (PEER, *OURS)
    spent = {forum.QUERIES[query]: seconds for query, seconds in times.items()}
    spent["Geometric mean"] = {
        name: statistics.geometric_mean(seconds[name] for seconds in times.values()) for name in contestants
    }
    lines = [
        [words, *(ms(seconds[name]) for name in contestants), *(ratio(seconds[PEER] / seconds[name]) for name in OURS)]
        for words, seconds in spent.items()
    ]
    header = ["Query", *(f"{name}, ms" for name in contestants), *(f"{name}, times faster" for name in OURS)]
    table(title, header, lines)


def _print_growth(runners, later_tenants, growth, times, rounds):
    """Add more tenants, and print what that does to the rows that each query reads and to its time."""

    def rows_read():
        return {(query, name): runners[name].begin("rows_read", query).result() for query in times for name in OURS}

    before = rows_read()
    _add_tenants(runners, later_tenants)
    later_times = {query: _timed(runners, query, rounds) for query in times}
    after = rows_read()
    lines = []
    for query in times:
        grows = any(after[query, name] > before[query, name] * _ALLOWED_GROWTH + _ALLOWED_MORE_ROWS for name in OURS)
        rows = [f"{before[query, name]:,} to {after[query, name]:,}" for name in OURS]
        slowing = [ratio(later_times[query][name] / times[query][name]) for name in OURS]
        lines.append([forum.QUERIES[query], *rows, *slowing, "yes" if grows else "no"])
    header = ["Query", *(f"{name}, rows read" for name in OURS), *(f"{name}, times as long" for name in OURS), "Grows"]
    table(f"With {growth} times as many rows of other tenants", header, lines)
