"""What else goes on in a server while reads are measured."""

import redis

from benchmarks.report import seconds


def cache_traffic(client):
    """Sends what a rate limiter would: a write to a key of its own, and a time to live for it."""
    client.pipeline(transaction=False).incr("limiter").pexpire("limiter", 60_000).execute()


class Neighbours:
    """A writer of the table and a cache on the same server. They act before each read, and leave its answer alone.

    Taking turns with the reader, they end whatever it might remember from its last call, and take none of its cores.
    """

    def __init__(self, url, write):
        self.write = write
        self.cache = redis.Redis.from_url(url) if url.startswith("redis") else None

    def act(self):
        self.write()
        if self.cache:
            cache_traffic(self.cache)

    def time_reads(self, read, arguments):
        """Returns the seconds for one read, and the answers."""
        elapsed, answers = 0, []
        for argument in arguments:
            self.act()
            spent, answer = seconds(lambda argument=argument: read(argument))
            elapsed += spent
            answers.append(answer)
        return elapsed / len(arguments), answers
