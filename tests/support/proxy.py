"""A TCP proxy on loopback that breaks connections the way networks do."""

import contextlib
import socket
import struct
import threading
import time
from urllib.parse import urlsplit

from tests.support.servers import HOST


class Proxy:
    """Forwards `port` to `target_port` from now until `close`, each chunk `delay` seconds late.

    `bandwidth` is in bytes a second, for each direction, and all connections share it. It may be changed.
    """

    def __init__(self, target_port, delay=0.0, bandwidth=None):
        self.delay = delay
        self.bandwidth = bandwidth
        self._busy_until = {"up": 0.0, "down": 0.0}
        self.swallowed = 0  # replies dropped so far
        self.forwarded = 0  # bytes, in both directions
        self._target_port = target_port
        self._lock = threading.Lock()
        self._links = set()
        self._trap = None
        self._is_closed = False
        self._listener = socket.create_server((HOST, 0))
        self.port = self._listener.getsockname()[1]
        self._acceptor = _start(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def url_for(self, url):
        """`url`, leading through this proxy."""
        parts = urlsplit(url)
        credentials, at, _ = parts.netloc.rpartition("@")
        return parts._replace(netloc=f"{credentials}{at}{HOST}:{self.port}").geturl()

    def reset(self, having_sent=b""):
        """Breaks every open connection, or those that had these bytes among their first requests."""
        for link in self._open_links():
            if having_sent in link.opening:
                link.cut()

    def black_hole(self):
        """Open connections go silent, with neither end told. New ones work."""
        for link in self._open_links():
            link.is_silent = True

    def swallow_next_reply(self, containing=b""):
        """Forwards the next request with these bytes in it, then closes instead of passing its reply on."""
        self._trap = containing

    def repoint(self, port):
        """Sends new connections to another port."""
        self._target_port = port

    def refuse(self):
        """Closes new connections at once, until `repoint`."""
        self._target_port = None

    def close(self):
        if not self._is_closed:
            self._is_closed = True
            socket.create_connection((HOST, self.port)).close()  # closing would not wake `accept`
            self._acceptor.join()
            self._listener.close()
            self.reset()

    def _open_links(self):
        with self._lock:
            return list(self._links)

    def _accept(self):
        while not self._is_closed:
            client, _ = self._listener.accept()
            try:
                if self._is_closed or self._target_port is None:
                    raise ConnectionAbortedError
                link = _Link(client, socket.create_connection((HOST, self._target_port)))
            except OSError:
                client.close()
                continue
            with self._lock:
                self._links.add(link)
            _start(self._serve, link)

    def _serve(self, link):
        replies = _start(self._pass_replies, link)
        self._pass_requests(link)
        replies.join()
        with self._lock:
            self._links.discard(link)
        link.close()

    def _pass_requests(self, link):
        tail = b""  # the awaited bytes may straddle two chunks
        with link.ending():
            for chunk in self._chunks(link, link.client):
                with self._lock:
                    if self._trap is not None and self._trap in tail[-len(self._trap) :][1:] + chunk:
                        self._trap, link.is_trapped = None, True
                tail = chunk
                if len(link.opening) < 2**14:
                    link.opening += chunk
                link.server.sendall(chunk)

    def _pass_replies(self, link):
        with link.ending():
            for chunk in self._chunks(link, link.server):
                if link.is_trapped:
                    self.swallowed += 1
                    return
                link.client.sendall(chunk)

    def _chunks(self, link, source):
        while chunk := source.recv(2**14 if self.bandwidth else 2**16):
            if self.delay:
                time.sleep(self.delay)
            if not link.is_silent:
                self._take_turn("up" if source is link.client else "down", len(chunk))
                self.forwarded += len(chunk)
                yield chunk

    def _take_turn(self, direction, size):
        if bandwidth := self.bandwidth:
            with self._lock:
                now = time.monotonic()
                sent_at = max(now, self._busy_until[direction]) + size / bandwidth
                self._busy_until[direction] = sent_at
            time.sleep(sent_at - now)


class _Link:
    """A client's connection, and the one to the server that was made for it."""

    def __init__(self, client, server):
        self.client, self.server = self._ends = client, server
        self.is_silent = False
        self.is_trapped = False
        self.opening = b""  # what the client sent first
        for end in self._ends:
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @contextlib.contextmanager
    def ending(self):
        """Passes the end of one direction on to both peers, unless the link is silent."""
        with contextlib.suppress(OSError):
            yield
        if not self.is_silent:
            self._shut_down()

    def cut(self):
        for end in self._ends:
            with contextlib.suppress(OSError):
                end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._shut_down()

    def close(self):
        for end in self._ends:
            end.close()

    def _shut_down(self):
        for end in self._ends:
            with contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


def _start(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
