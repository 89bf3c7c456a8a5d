"""Plays a sequence over raw sockets, and records what the server sends."""

import socket
from contextlib import ExitStack
from typing import NamedTuple

from servers import HOST, PATIENCE_SECONDS


class Delivery(NamedTuple):
    subject: str
    sid: str
    reply: str | None
    headers: bytes | None
    payload: bytes


class Connection:
    def __init__(self, port):
        self.deliveries, self.answers = [], []
        self._socket = socket.create_connection((HOST, port), PATIENCE_SECONDS)
        # Each write is then a segment of its own.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._input = self._socket.makefile("rb")

    def take_turn(self, writes):
        *early, last = writes or [b""]
        for data in early:
            self._socket.sendall(data)
        self._socket.sendall(last + b"PING\r\n")
        while (line := self._read()) != b"PONG\r\n":
            if not line:
                raise ConnectionError(f"the server hung up after {self.answers}")

    def hang_up(self):
        """Returns when the server has closed its side too."""
        self._socket.shutdown(socket.SHUT_WR)
        while self._read():
            pass

    def close(self):
        self._input.close()
        self._socket.close()

    def _read(self):
        line = self._input.readline()
        match line.decode().split():
            case ["MSG", subject, sid, *reply, size]:
                self._read_message(subject, sid, reply, None, int(size))
            case ["HMSG", subject, sid, *reply, headers_size, size]:
                self._read_message(subject, sid, reply, int(headers_size), int(size))
            case [] | ["INFO", *_] | ["PING"]:
                pass
            case _:
                self.answers.append(line)
        return line

    def _read_message(self, subject, sid, reply, headers_size, size):
        headers = None if headers_size is None else self._input.read(headers_size)
        payload = self._input.read(size - (headers_size or 0))
        if self._input.read(2) != b"\r\n":
            raise ConnectionError(f"a message to {subject} does not end where its size says")
        self.deliveries.append(Delivery(subject, sid, " ".join(reply) or None, headers, payload))


def play(turns, port):
    """Gives the connections by their numbers, all closed."""
    connections, live = {}, set()
    with ExitStack() as cleanup:
        for number, writes, closes in turns:
            if number not in connections:
                connections[number] = Connection(port)
                cleanup.callback(connections[number].close)
                live.add(number)
            connections[number].take_turn(writes)
            if closes:
                connections[number].hang_up()
                live.remove(number)
        for number in live:
            connections[number].take_turn([])
        for number in live:
            connections[number].hang_up()
    return connections
