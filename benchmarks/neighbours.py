"""What else goes on in a server while a read is measured."""


def cache_traffic(client):
    """Sends what a rate limiter would: a write to a key of its own, and a time to live for it."""
    client.pipeline(transaction=False).incr("limiter").pexpire("limiter", 60_000).execute()
