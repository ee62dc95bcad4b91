"""A TCP proxy in front of one of our servers: it counts round trips, adds latency and loses replies."""

import select
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from tests.support.servers import HOST, Server

CHUNK = 1 << 20


@contextmanager
def proxy(server: Server, delay: float = 0.005) -> Iterator["Proxy"]:
    """Run a proxy that adds `delay` seconds to each round trip.

    A request is held until the client has been silent for that long, which also makes a pipeline that was
    sent in several writes count once. With no delay, such a pipeline may count more than once.
    """
    running = Proxy(server, delay)
    try:
        yield running
    finally:
        running.close()


@dataclass
class _Link:
    client: socket.socket
    server: socket.socket
    answered: bool = True
    doomed: bool = False

    def cut(self) -> None:
        for end in (self.client, self.server):
            with suppress(OSError):  # closed already
                end.shutdown(socket.SHUT_RDWR)


class Proxy:
    """`round_trips` includes each new connection's handshake: warm the client up, then set it to 0."""

    def __init__(self, server: Server, delay: float) -> None:
        self.delay = delay
        self.round_trips = 0
        self.dropped = 0
        self.rewrite: Callable[[bytes], bytes] = bytes  # what becomes of each piece of a reply
        self.rewrite_request: Callable[[bytes], bytes] = bytes
        self._upstream = (HOST, server.port)
        self._drop: bytes | None = None
        self._lock = threading.Lock()
        self._links: list[_Link] = []
        self._closing = False
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"redis://{HOST}:{self.port}"
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def drop_next_reply(self, containing: bytes = b"") -> None:
        """Let the next request that holds these bytes run, then hang up on its client instead of replying."""
        self._drop = containing

    def lead_to(self, server: Server) -> None:
        """Send new connections to another server, as a name does after a failover."""
        self._upstream = (HOST, server.port)

    def close(self) -> None:
        self._closing = True
        socket.create_connection((HOST, self.port)).close()  # wakes accept()
        self._acceptor.join()
        self._listener.close()
        for link in self._links:
            link.cut()

    def _accept(self) -> None:
        while True:
            client, _ = self._listener.accept()
            if self._closing:
                client.close()
                return
            try:
                link = _Link(client, socket.create_connection(self._upstream))
            except ConnectionError:  # the server is down, and the client should see that
                client.close()
                continue
            self._links.append(link)
            threading.Thread(target=self._relay, args=[link], daemon=True).start()

    def _relay(self, link: _Link) -> None:
        with link.client, link.server:
            for end in (link.client, link.server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            replies = threading.Thread(target=self._relay_replies, args=[link], daemon=True)
            replies.start()
            with suppress(OSError):
                while request := self._read_request(link.client):
                    self._note(link, request)
                    link.server.sendall(self.rewrite_request(request))
            link.cut()
            replies.join()

    def _read_request(self, client: socket.socket) -> bytes:
        chunks = [client.recv(CHUNK)]
        while chunks[-1] and select.select([client], [], [], self.delay)[0]:
            chunks.append(client.recv(CHUNK))
        return b"".join(chunks)

    def _note(self, link: _Link, request: bytes) -> None:
        with self._lock:
            self.round_trips += link.answered
            link.answered = False
            if self._drop is not None and self._drop in request:
                self._drop = None
                link.doomed = True

    def _relay_replies(self, link: _Link) -> None:
        with suppress(OSError):
            while reply := link.server.recv(CHUNK):
                with self._lock:
                    link.answered = True
                    if link.doomed:
                        self.dropped += 1
                        break
                link.client.sendall(self.rewrite(reply))
        link.cut()
