"""A join of a million rows: how long it holds the server, what it costs in memory, and how it grows."""

import multiprocessing
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import redis

import rlj_om
from benchmarks import data
from benchmarks.report import median_seconds, ms, seconds, table
from benchmarks.runner import QUIET, forget_steps
from benchmarks.shop import Client, Order
from rlj_om.read import lookup, snapshot
from tests.support import servers

SPAWN = multiprocessing.get_context("spawn")


def _peak_megabytes():
    # Not getrusage(), whose peak a child inherits from its parent.
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _stream(url, rounds):
    rlj_om.connect(url)
    Client.find(Client.id == 2).left_join(Order).all()
    before = _peak_megabytes()
    elapsed = statistics.median(seconds(_join)[0] for _ in range(rounds))
    return elapsed, _peak_megabytes() - before


def _ping(url, ready, stop, results):
    """Another client, that wants an answer each millisecond. One that is held up counts for all it has missed."""
    client, waits = redis.Redis.from_url(url, socket_timeout=None), []
    client.ping()
    ready.set()
    due = time.perf_counter()
    while not stop.is_set():
        client.ping()
        now = time.perf_counter()
        while due <= now:
            waits.append(now - due)
            due += 0.001
        time.sleep(max(0.0, due - time.perf_counter()))
    results.put(statistics.quantiles(waits, n=100)[98])


def _others_p99(url, work):
    ready, stop, results = SPAWN.Event(), SPAWN.Event(), SPAWN.Queue()
    pinger = SPAWN.Process(target=_ping, args=(url, ready, stop, results))
    pinger.start()
    ready.wait()
    try:
        work()
    finally:
        stop.set()
    p99 = results.get()
    pinger.join()
    return p99


def _longest_step(server, work):
    server.call("CONFIG", "SET", "slowlog-log-slower-than", 1000, "slowlog-max-len", 100_000)
    forget_steps(server)
    work()
    steps = [entry[2] / 1e6 for entry in server.call("SLOWLOG", "GET", -1) if entry[3][0].startswith("EVAL")]
    return max(steps, default=0.001)


def _join():
    return sum(1 for _ in Client.find().left_join(Order).stream())


def _one_big_script():
    with mock.patch.object(snapshot, "BUDGET", 10**9), mock.patch.object(lookup, "FIRST_PAGE", 10**9):
        _join()


def _measure(kind, orders, hot_share, full):
    with servers.start(kind, *QUIET, "--busy-reply-threshold", "600000") as server:
        rlj_om.connect(f"{server.url}?socket_timeout=600")
        data.load(Client, data.clients(orders // 10))
        loading = _longest_step(
            server, lambda: data.load(Order, data.orders(orders, orders // 10, hot_share=hot_share))
        )
        with ProcessPoolExecutor(1, SPAWN) as fresh:
            elapsed, megabytes = fresh.submit(_stream, server.url, 1 if hot_share else 3).result()
        keys = iter(data.sample(10_000, orders // 10))
        one = median_seconds(lambda: Client.find(Client.id == next(keys)).left_join(Order).all(), most=2000)
        figures = {"stream": elapsed, "megabytes": megabytes, "one": one, "loading": loading}
        if full:
            figures["step"] = _longest_step(server, _join)
        if full and not hot_share:
            figures["filter"] = _longest_step(server, Order.find(Order.name == "none such").all)
            figures["p99"] = _others_p99(server.url, _join)
            figures["big"] = _others_p99(server.url, _one_big_script)
        return figures


def main(orders=1_000_000):
    columns = []
    for kind in ("modules", "redis8"):
        least, tenth = (_measure(kind, orders // share, 0, full=False) for share in (100, 10))
        whole, hot = (_measure(kind, orders, share, full=True) for share in (0, 0.5))
        columns.append(
            {
                "Streaming the join, ms": ms(whole["stream"]),
                "The same, over a join a tenth its size": f"{whole['stream'] / tenth['stream']:.1f}x",
                "Memory added to Python, MB": f"{whole['megabytes']:.0f}",
                "Longest step of the join, ms": ms(whole["step"]),
                "Another client's p99 during the join, ms": ms(whole["p99"]),
                "The same, with the join as one big script, ms": ms(whole["big"]),
                "One client owning half the orders: streaming, ms": ms(hot["stream"]),
                "The same: memory added to Python, MB": f"{hot['megabytes']:.0f}",
                "The same: longest step, ms": ms(hot["step"]),
                "Longest step of a filter that matches nothing, ms": ms(whole["filter"]),
                "Longest step of `add`, ms": ms(whole["loading"]),
                f"One client's join among {orders // 100:,} orders, ms": ms(least["one"]),
                f"The same among {orders:,}, ms": ms(whole["one"]),
            }
        )
    lines = [[name, *(column[name] for column in columns)] for name in columns[0]]
    table(f"{orders // 10:,} clients and {orders:,} orders", ["", "search", "buckets"], lines)
