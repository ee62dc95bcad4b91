"""The best 20 of a search, the size of the index and the cost of a save, beside PostgreSQL and RediSearch."""

from contextlib import ExitStack

from benchmarks.full_text.data import SEARCHES, TEXT_BYTES
from benchmarks.report import ms, ratio, table
from benchmarks.runner import OURS, Runner, start_redis
from tests.support.postgres import postgres

_TIMINGS = {"idle": "on an idle server", "with_asyncio": "with asyncio", "after_writes": "with a write before each"}


def main(texts):
    with ExitStack() as running:
        urls = {"PostgreSQL": running.enter_context(postgres())}
        urls |= {name: start_redis(running, name).url for name in ("RediSearch", *OURS)}
        runners = {
            name: running.enter_context(Runner("benchmarks.full_text.work", name, url)) for name, url in urls.items()
        }
        loading = {name: runner.begin("load", texts) for name, runner in runners.items()}
        sizes = [[name, f"{size.result() / texts / TEXT_BYTES:.2f}"] for name, size in loading.items()]
        table(f"The index of {texts:,} texts", ["", "Bytes for each byte of text"], sizes)
        matches = {search: _agreed_matches(runners, search) for search in SEARCHES}
        for method, manner in _TIMINGS.items():
            _print_times(runners, method, f"The best 20, {manner}, in ms", matches)
        costs = [[name, *(f"{cost * 1e6:.0f}" for cost in runners[name].begin("save_costs").result())] for name in OURS]
        table(
            "The server's time for saving a text, in µs",
            ["", "With the index", "With a member for each word", "With no index"],
            costs,
        )


def _agreed_matches(runners, search):
    counts = {name: runner.begin("matches", search).result() for name, runner in runners.items()}
    if len(set(counts.values())) > 1:
        raise SystemExit(f"The contestants disagree on {search}: {counts}")
    return counts[OURS[0]]


def _print_times(runners, method, title, matches):
    rows = []
    for search, count in matches.items():
        seconds = {name: runner.begin(method, search).result() for name, runner in runners.items()}
        faster = " / ".join(ratio(seconds["PostgreSQL"] / seconds[name]) for name in OURS)
        slower = ratio(seconds["search"] / seconds["RediSearch"])
        rows.append([search, f"{count:,}", *map(ms, seconds.values()), faster, slower])
    table(title, ["", "Matches", *runners, "Times as fast as PostgreSQL", "Times RediSearch's time"], rows)
