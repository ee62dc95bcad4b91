"""The tracker's calls beside SQLAlchemy's on PostgreSQL, with answers checked equal."""

import statistics
from collections import defaultdict
from contextlib import ExitStack

from benchmarks.application.work import CALLS
from benchmarks.report import ms, ratio, table
from benchmarks.runner import OURS, Runner, start_redis
from tests.support.postgres import postgres

PEER = "PostgreSQL"


def main(issues, rounds, only):
    with ExitStack() as running:
        urls = {PEER: running.enter_context(postgres())} | {name: start_redis(running, name).url for name in OURS}
        runners = {
            name: running.enter_context(
                Runner("benchmarks.application.work", "alchemy" if name == PEER else "ours", url, issues)
            )
            for name, url in urls.items()
        }
        for loading in [runner.begin("load") for runner in runners.values()]:
            loading.result()
        header = ["Call", *(f"{name}, ms" for name in runners), *(f"{name}, times faster" for name in OURS)]
        for is_async, title in enumerate(
            [f"{issues:,} issues, with Meta.exclusive and a write before each call", "With asyncio"]
        ):
            lines = []
            for call in only or CALLS:
                spent = _timed(runners, call, rounds, is_async)
                gains = [ratio(spent[PEER] / spent[name]) for name in OURS]
                lines.append([CALLS[call], *map(ms, spent.values()), *gains])
            table(title, header, lines)


def _timed(runners, call, rounds, is_async):
    """Return each contestant's seconds. They take turns, and the first round, which fills caches, is not counted."""
    times = defaultdict(list)
    for _ in range(rounds + 1):
        answers = {}
        for name, runner in runners.items():
            seconds, answers[name] = runner.begin("measure", call, is_async).result()
            times[name].append(seconds)
        if any(answer != answers[PEER] for answer in answers.values()):
            raise SystemExit(f"The contestants disagree on {call}: {answers}")
    return {name: statistics.median(values[1:]) for name, values in times.items()}
