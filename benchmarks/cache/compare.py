"""Prints the times of cached and uncached reads, and how many times faster than a peer's they are."""

from contextlib import ExitStack

from benchmarks.report import ms, ratio, table
from benchmarks.runner import Runner, start_redis
from tests.support.postgres import postgres

# what, the work, the cache's lag, the peer, the goal
ROWS = [
    ("`get`", "get", 1, "redis-om", 10),
    ("One row by a unique field", "by_name", 1, "redis-om", 10),
    ("A parent with its children", "one_client", 1, "redis-om", 10),
    ("Sum by parent, with no rollup", "revenue", 0, "PostgreSQL", 2),
    ("Parents with no child", "idle_clients", 0, "PostgreSQL", 2),
    ("The whole join, as models", "join", 0, "PostgreSQL", 10),
]
SYNC_AND_ASYNC = (False, True)


def main(orders, rounds):
    def measured(kind, url, lag, works, loads=False):
        with Runner("benchmarks.cache.work", kind, url, lag, orders) as runner:
            if loads:
                runner.begin("load").result()
            size = runner.begin("bytes_for_each_row").result() if lag else None
            modes = SYNC_AND_ASYNC if kind == "ours" and lag is not None else (False,)
            return runner.begin("measure", works, modes, rounds).result(), size

    with_lag, exact = ([row[1] for row in ROWS if bool(row[2]) is wanted] for wanted in (True, False))
    with ExitStack() as running:
        peers, _ = measured("stock", start_redis(running, "redis-om").url, None, with_lag, loads=True)
        peers |= measured("alchemy", running.enter_context(postgres()), None, exact, loads=True)[0]
        url = start_redis(running, "buckets").url
        uncached, _ = measured("ours", url, None, with_lag + exact, loads=True)
        cached, size = measured("ours", url, 1, with_lag)
        cached |= measured("ours", url, 0, exact)[0]

    lines = []
    for words, work, lag, peer, goal in ROWS:
        theirs, ours = peers[work, False], [cached[work, mode] for mode in SYNC_AND_ASYNC]
        times = map(ms, (theirs, uncached[work, False], *ours))
        lines.append([words, lag, peer, *times, *(ratio(theirs / each) for each in ours), goal])
    header = ["Call", "max_lag", "Peer", "Peer, ms", "Uncached, ms", "Cached, ms", "Cached and async, ms"]
    header += ["Cached, times faster", "Cached and async, times faster", "Goal"]
    table(
        f"{orders:,} orders, beside 100 writes a second to Redis (median of {rounds}; the peers block)", header, lines
    )
    print(f"\nA cached order, with a foreign key and a unique field, takes {size:,.0f} bytes.")
