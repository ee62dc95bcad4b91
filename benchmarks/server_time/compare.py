"""The server's processor time for each call, as a multiple of redis-om's, with the wall time beside it."""

import statistics
from collections import defaultdict
from contextlib import ExitStack

from benchmarks.everyday.data import SALES_PER_SHOP
from benchmarks.report import ratio, table
from benchmarks.runner import EXCLUSIVE, Runner, start_redis
from benchmarks.server_time.work import WORK

PEER, OURS = "redis-om", ("search", EXCLUSIVE, "buckets")
EVERYONE = (PEER, *OURS)


def main(shops, calls, rounds, only):
    with ExitStack() as running:
        runners = {}
        for name in EVERYONE:
            session = ("stock" if name == PEER else "ours", start_redis(running, name).url, shops, name == EXCLUSIVE)
            runners[name] = running.enter_context(Runner("benchmarks.server_time.work", *session))
        reads_first = sorted(WORK, key=lambda work: not work.beside_cache)  # while the table has its stated size
        times = {work: _measured(runners, work, calls, rounds) for work in reads_first if not only or work.name in only}

    multiples, capacities, walls = [], [], []
    for work in filter(times.__contains__, WORK):
        server, wall = times[work]
        goals = zip(OURS, work.goals, strict=True)
        cells = [f"{ratio(server[name] / server[PEER])} (goal {goal})" for name, goal in goals]
        multiples.append([work.words, *(f"{server[name] * 1e6:,.0f}" for name in EVERYONE), *cells])
        capacities.append([work.words, *(f"{1 / server[name]:,.0f}" for name in EVERYONE)])
        speedups = [ratio(wall[PEER] / wall[name]) for name in OURS]
        walls.append([work.words, *(f"{wall[name] * 1e6:,.0f}" for name in EVERYONE), *speedups])
    microseconds = [f"{name}, µs" for name in EVERYONE]
    table(
        f"The server's processor time, on {shops * SALES_PER_SHOP:,} rows with a foreign key and two indexes "
        f"(median of {rounds})",
        ["Call", *microseconds, *(f"{name}, times redis-om's" for name in OURS)],
        multiples,
    )
    table("Calls a second that would saturate the server's thread, from that time", ["Call", *EVERYONE], capacities)
    table("Wall time", ["Call", *microseconds, *(f"{name}, times faster" for name in OURS)], walls)


def _measured(runners, work, calls, rounds):
    """Returns each contestant's server time and wall time. They take turns, and the first round is not counted."""
    server, wall = defaultdict(list), defaultdict(list)
    for _ in range(rounds + 1):
        answers = {}
        for name, runner in runners.items():
            on_server, on_wall, answers[name] = runner.begin("measure", work, calls).result()
            server[name].append(on_server)
            wall[name].append(on_wall)
        if any(found != answers[PEER] for found in answers.values()):
            raise SystemExit(f"The contestants disagree on {work.name}.")
    return [{name: statistics.median(values[1:]) for name, values in spent.items()} for spent in (server, wall)]
