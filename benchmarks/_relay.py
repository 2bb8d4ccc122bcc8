"""The process behind `benchmarks.proxy.Proxy`. It imports only the standard library, so that it starts at once.

It prints its port, then answers each command on stdin with its counts. It ends when stdin closes.
"""

from __future__ import annotations

import os
import select
import selectors
import socket
import sys
import time
from collections import deque


class End:
    """One of the two sockets of a relayed connection."""

    peer: End

    def __init__(self, connection: socket.socket, is_client: bool) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setblocking(False)
        self.socket = connection
        self.is_client = is_client
        self.answered = True  # whether this end has been sent anything since it last spoke
        self.unsent = bytearray()
        self.ended = False  # it has nothing more to say
        self.closing = False  # close it once `unsent` is empty
        self.lost = False
        self.events = 0


class Relay:
    def __init__(self, host: str, port: int, latency: float) -> None:
        self.target = host, port
        self.delay = latency / 2  # each way
        self.listener = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.selector = selectors.DefaultSelector()
        self.ends: set[End] = set()
        self.in_flight: deque[tuple[float, End, bytes]] = deque()  # when due, for whom, what
        self.round_trips = 0
        self.loses_new = False
        self.cuts = 0
        self.to_cut: str | None = None  # of the next COMMIT: its "request" or its "reply"
        self.doomed: End | None = None  # what it says next is dropped, with its connection
        self.to_hold = b""  # what the next request to be held contains
        self.held: list[tuple[socket.socket, bytes]] = []  # each with its connection to the server

    def serve(self) -> None:
        self.selector.register(self.listener, selectors.EVENT_READ)
        self.selector.register(sys.stdin, selectors.EVENT_READ)
        print(self.listener.getsockname()[1], flush=True)
        while True:
            for key, events in self.wait():
                if end := key.data:
                    if events & end.events & selectors.EVENT_WRITE:
                        self.flush(end)
                    if events & end.events & selectors.EVENT_READ:
                        self.read(end)
                elif key.fileobj is self.listener:
                    self.accept()
                elif command := os.read(key.fd, 4096):
                    self.obey(command.decode().strip())
                else:
                    return
            while self.in_flight and self.in_flight[0][0] <= time.monotonic():
                self.deliver(*self.in_flight.popleft()[1:])

    def wait(self) -> list[tuple[selectors.SelectorKey, int]]:
        if not self.in_flight:
            return self.selector.select()
        # epoll rounds a timeout up to whole milliseconds, and select does not.
        ready = select.select([self.selector], [], [], max(0, self.in_flight[0][0] - time.monotonic()))[0]
        return self.selector.select(0) if ready else []

    def obey(self, command: str) -> None:
        match command.split():
            case ["lose", which]:
                self.loses_new = which == "all"
                for end in self.ends:
                    end.lost = True
                    self.watch(end)
            case ["mend"]:
                self.loses_new = False
            case ["cut", what]:
                self.to_cut = what
            case ["hold", containing]:
                self.to_hold = bytes.fromhex(containing)
            case ["deliver"]:
                server, request = self.held.pop()
                with server:
                    server.setblocking(True)
                    server.sendall(request)
                    server.recv(1)
        print(self.round_trips, self.cuts, flush=True)

    def accept(self) -> None:
        connection = self.listener.accept()[0]
        try:
            client, server = End(connection, True), End(socket.create_connection(self.target), False)
        except OSError:
            connection.close()
            return
        client.peer, server.peer = server, client
        for end in (client, server):
            end.lost = self.loses_new
            self.ends.add(end)
            self.watch(end)

    def read(self, end: End) -> None:
        try:
            data = end.socket.recv(1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if self.to_cut and end.is_client and b"COMMIT\0" in data:
            self.doomed, self.to_cut = end if self.to_cut == "request" else end.peer, None
        if self.to_hold and end.is_client and self.to_hold in data:
            self.held.append((end.peer.socket.dup(), data))
            self.doomed, self.to_hold = end, b""
        if end is self.doomed:
            self.cuts += 1
            self.close(end)
            return
        if not data:
            end.ended = True
            self.watch(end)
        elif end.is_client and end.answered:
            end.answered = False
            self.round_trips += 1
        if self.delay:
            self.in_flight.append((time.monotonic() + self.delay, end.peer, data))
        else:
            self.deliver(end.peer, data)

    def deliver(self, end: End, data: bytes) -> None:
        """Empty `data` means that the peer has closed."""
        if end.lost or end not in self.ends:
            return
        end.answered = True
        end.closing = not data
        end.unsent += data
        self.flush(end)

    def flush(self, end: End) -> None:
        try:
            del end.unsent[: end.socket.send(end.unsent)]
        except BlockingIOError:
            pass
        except OSError:
            end.unsent.clear()
        if end.closing and not end.unsent:
            self.close(end)
        else:
            self.watch(end)

    def close(self, end: End) -> None:
        for closed in (end, end.peer):
            closed.lost = True
            self.watch(closed)
            self.ends.remove(closed)
            closed.socket.close()

    def watch(self, end: End) -> None:
        reading = 0 if end.ended else selectors.EVENT_READ
        writing = selectors.EVENT_WRITE if end.unsent else 0
        events = 0 if end.lost else reading | writing
        if events != end.events:
            if end.events:
                self.selector.unregister(end.socket)
            if events:
                self.selector.register(end.socket, events, end)
            end.events = events


if __name__ == "__main__":
    Relay(sys.argv[1], int(sys.argv[2]), float(sys.argv[3])).serve()
