"""One address in front of several servers, as a load balancer or a DNS name is."""

import socket
import socketserver
import threading
import time
from contextlib import contextmanager, suppress


class Proxy(socketserver.ThreadingTCPServer):
    """New connections go to the port `target`. Those already open stay where they are."""

    delay = 0  # Seconds that it adds to each round trip.

    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), Relay)
        self.target, self.port, self.relays = target, self.server_address[1], []

    def forget_connections(self):
        """Tell no client, as when a host reboots. Each finds out when it next sends."""
        for relay in self.relays:
            relay.is_forgotten = True

    def lose_replies(self):
        """Let each open connection deliver one more request, and cut it in place of the reply."""
        for relay in self.relays:
            relay.loses_reply = True


class Relay(socketserver.BaseRequestHandler):
    is_forgotten = loses_reply = False

    def handle(self):
        self.server.relays.append(self)
        target = ("127.0.0.1", self.server.target)
        with suppress(OSError), socket.create_connection(target) as upstream:
            replies = threading.Thread(
                target=_copy, args=[upstream, self.request, lambda: self.loses_reply]
            )
            replies.start()
            _copy(self.request, upstream, lambda: self.is_forgotten, self.server.delay)
            replies.join()


def _copy(source, destination, is_cut, delay=0):
    with suppress(OSError):
        while (data := source.recv(65536)) and not is_cut():
            time.sleep(delay)
            destination.sendall(data)
    _cut(source)
    _cut(destination)


def _cut(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)


@contextmanager
def proxy(target):
    with Proxy(target) as server:
        threading.Thread(target=server.serve_forever, args=[0.005]).start()
        try:
            yield server
        finally:
            server.shutdown()
            for relay in server.relays:
                _cut(relay.request)
