import importlib

import click

ROWS = click.IntRange(min=100)
PARTS = ("queries", "maintenance", "files")


def _run(suite, *arguments):
    # Imported only when run: the suites declare models of the same names.
    importlib.import_module(f"benchmarks.{suite}").main(*arguments)


@click.group(invoke_without_command=True)
@click.pass_context
def main(context):
    """Runs a benchmark on servers of its own.

    With no command, it runs `everyday`, `server-time`, `upkeep`, `compare` and `forum`.
    """
    if not context.invoked_subcommand:
        for command in (everyday, server_time, upkeep, compare, forum):
            context.invoke(command)


@main.command()
@click.option("--parents", type=ROWS, default=4000, show_default=True, help="Each has about 20 children.")
@click.option("--rounds", type=click.IntRange(min=1), default=5, show_default=True)
@click.option(
    "--growth", type=click.IntRange(min=1), default=10, show_default=True, help="Again on this many times the rows."
)
@click.option("--only", metavar="NAME", multiple=True, help="Time just this call, such as count_state.")
def everyday(parents, rounds, growth, only):
    """Gets, counts, pages, sums and saves, beside redis-om and SQLAlchemy."""
    _run("everyday.compare", parents, rounds, growth, only)


@main.command()
@click.option("--parents", type=ROWS, default=1000, show_default=True, help="Each has about 20 children.")
@click.option("--calls", type=click.IntRange(10, 2000), default=200, show_default=True, help="In each round.")
@click.option("--rounds", type=click.IntRange(min=1), default=5, show_default=True)
@click.option("--only", metavar="NAME", multiple=True, help="Measure just this call, such as insert.")
def server_time(parents, calls, rounds, only):
    """The server's processor time for each call, the calls a second that it allows, and the wall time."""
    _run("server_time.compare", parents, calls, rounds, only)


@main.command()
@click.option("--parents", type=ROWS, default=4000, show_default=True, help="Each has about 20 children.")
@click.option("--rounds", type=click.IntRange(min=1), default=9, show_default=True)
def upkeep(parents, rounds):
    """What each compound index and rollup adds to a write and to memory."""
    _run("everyday.upkeep", parents, rounds)


@main.command()
@click.option("--orders", type=ROWS, default=100_000, show_default=True)
@click.option("--rounds", type=click.IntRange(min=1), default=5, show_default=True)
@click.option("--chart", type=click.Path(dir_okay=False), help="Draw the join's times in this file.")
def compare(orders, rounds, chart):
    """Joins and loads, beside redis-om and SQLAlchemy."""
    _run("compare", orders // 10, orders, rounds, chart)


@main.command()
@click.option("--topics", type=click.IntRange(min=1000), default=60_000, show_default=True)
@click.option("--rounds", type=click.IntRange(min=1), default=3, show_default=True)
@click.option(
    "--growth", type=click.IntRange(1, 30), default=3, show_default=True, help="Again with this many times the tenants."
)
@click.option("--only", metavar="NAME", multiple=True, help="Time just this query, such as unread.")
def forum(topics, rounds, growth, only):
    """The queries of a forum whose tenants share tables, beside SQLAlchemy on PostgreSQL."""
    _run("forum.compare", topics, rounds, growth, only)


@main.command()
@click.option("--orders", type=ROWS, default=100_000, show_default=True)
@click.option("--wide", is_flag=True, help="Rows with ULID keys, datetimes and embedded models.")
@click.option("--delay", type=float, default=0, help="Milliseconds of network delay to add.")
@click.option("--only", type=click.Choice(PARTS), multiple=True, default=PARTS, help="Time just this part.")
def features(orders, wide, delay, only):
    """Each feature, sync, async and through the command line."""
    _run("features", orders, wide, delay / 1000, only)


@main.command()
@click.option("--orders", type=ROWS, default=1_000_000, show_default=True)
def scale(orders):
    """A large join: its longest step, its memory and its growth."""
    _run("scale", orders)


@main.command()
@click.option("--rows", type=ROWS, default=1_000_000, show_default=True)
def maintenance(rows):
    """Check, migrate, rewrite, dump and restore, on a table and on one a tenth its size."""
    _run("maintenance", rows)


@main.command()
@click.option("--rows", type=ROWS, default=1_000_000, show_default=True)
def lookups(rows):
    """Each index pattern, on a small table and a large one."""
    _run("lookups", rows)


@main.command()
@click.option("--orders", type=ROWS, default=1_000_000, show_default=True)
def cluster(orders):
    """How evenly a partitioned table uses three nodes."""
    _run("cluster", orders)


@main.command()
@click.option("--tenants", type=ROWS, default=1000, show_default=True)
def tenants(tenants):
    """What each tenant costs the server and this process."""
    _run("tenants", tenants)


@main.command()
@click.option("--count", type=ROWS, default=4000, show_default=True, help="Transfers, or claims, in each round.")
@click.option("--rounds", type=click.IntRange(min=1), default=3, show_default=True)
@click.option(
    "--only",
    type=click.Choice(("transfers", "queue", "numbers")),
    multiple=True,
    default=("transfers", "queue", "numbers"),
)
def transactions(count, rounds, only):
    """Transfers beside SQLAlchemy on PostgreSQL, workers that drain a queue, and gapless numbers."""
    _run("transactions", count, rounds, only)


@main.command()
@click.option("--rows", type=click.IntRange(100, 100_000), default=99_000, show_default=True)
def writes(rows):
    """What large writes and hot rows cost the server, an event loop and each other."""
    _run("writes", rows)


@main.command()
@click.option("--rows", type=ROWS, default=20_000, show_default=True)
@click.option("--rounds", type=click.IntRange(min=1), default=15, show_default=True)
def hashes(rows, rounds):
    """A HashModel's get, save and find, beside redis-om's."""
    _run("hashes", rows, rounds)


@main.command()
@click.option("--scale", type=click.FloatRange(min=0.001), default=0.1, show_default=True, help="The scale factor.")
@click.option("--only", type=click.IntRange(1, 22), multiple=True, help="Time just this query.")
def tpch(scale, only):
    """TPC-H's queries in SQL, beside SQLite on a local file."""
    _run("tpch", scale, only)


@main.command()
@click.option("--rows", type=ROWS, default=200_000, show_default=True, help="The target is set for 1,000,000.")
def admin(rows):
    """The admin's lists on a large table, and `to_arrow()` beside `all()`."""
    _run("admin", rows)


@main.command()
@click.option("--texts", type=ROWS, default=30_000, show_default=True, help="Of 1 KB each.")
def full_text(texts):
    """The best 20 of a search, the index's size and the cost of a save, beside PostgreSQL and RediSearch."""
    _run("full_text.compare", texts)


@main.command()
@click.option("--watchers", type=click.IntRange(min=1), default=1000, show_default=True)
@click.option("--rate", type=click.IntRange(min=10), default=500, show_default=True, help="Writes a second.")
@click.option("--seconds", type=click.FloatRange(min=0.2), default=4, show_default=True)
@click.option("--calls", type=click.IntRange(min=20), default=200, show_default=True, help="Of each write, in a round.")
def changes(watchers, rate, seconds, calls):
    """How soon watchers hear of a commit, and what a feed adds to a write in the server."""
    _run("changes", watchers, rate, seconds, calls)


@main.command()
@click.option("--issues", type=click.IntRange(min=200), default=20_000, show_default=True)
@click.option("--rounds", type=click.IntRange(min=1), default=3, show_default=True)
@click.option("--only", metavar="NAME", multiple=True, help="Time just this call, such as page or hits.")
def application(issues, rounds, only):
    """Paging, upserts, relations in queries and percentiles, beside SQLAlchemy on PostgreSQL."""
    _run("application.compare", issues, rounds, only)


@main.command()
@click.option("--orders", type=ROWS, default=100_000, show_default=True)
@click.option("--rounds", type=click.IntRange(min=1), default=3, show_default=True)
def cache(orders, rounds):
    """Reads of cached tables, beside the same tables uncached, redis-om and SQLAlchemy on PostgreSQL."""
    _run("cache.compare", orders, rounds)


if __name__ == "__main__":
    main()
