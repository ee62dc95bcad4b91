"""A contestant in a process of its own, on a server of its own."""

import importlib
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

from tests.support import servers

OURS = ("search", "buckets")
EXCLUSIVE = "search, exclusive"  # with Meta.exclusive
UNCAPPED = ("MAXSEARCHRESULTS", "1000000", "TIMEOUT", "0")
QUIET = ("--save", "")  # a background save would take one of the cores

_session = []


class Runner(ProcessPoolExecutor):
    """Holds `module.Session(*arguments)` in another process."""

    def __init__(self, module, *arguments):
        super().__init__(1, multiprocessing.get_context("spawn"), _start, (module, arguments))

    def begin(self, method, *arguments):
        return self.submit(_call, method, arguments)


def _start(module, arguments):
    _session.append(importlib.import_module(module).Session(*arguments))


def _call(method, arguments):
    return getattr(_session[0], method)(*arguments)


def start_redis(stack, contestant):
    options = {"search_arguments": UNCAPPED} if contestant == "redis-om" else {}
    return stack.enter_context(servers.start("redis8" if contestant == "buckets" else "modules", *QUIET, **options))


def forget_steps(server):
    for _ in range(2):  # emptying a long log is itself a slow command
        server.call("SLOWLOG", "RESET")


def memory(server):
    """Bytes that the server holds for data."""
    time.sleep(0.3)  # for the clients' buffers to be freed
    with server.client() as client:
        used = client.info("memory")
    return used["used_memory"] - used["mem_clients_normal"]
