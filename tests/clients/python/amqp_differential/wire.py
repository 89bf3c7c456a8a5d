"""An AMQP 0-9-1 connection that sends what it is told to, and does nothing by itself."""

import socket
import struct
import zlib
from typing import NamedTuple

from pika import frame, spec

from servers import HOST, PATIENCE_SECONDS

from .content import read_header

# The least that RabbitMQ accepts.
FRAME_MAX = 8192
FRAME_OVERHEAD = 8
RESERVED_FIELDS = {"ticket", "out_of_band", "channel_id", "cluster_id"}
CAPABILITIES = {"consumer_cancel_notify": True, "authentication_failure_close": True, "basic.nack": True}


class Command(NamedTuple):
    """A method, with its content if it has any."""

    channel: int
    method: object
    properties: dict | None = None
    body: bytes | None = None

    def encode(self):
        frames = [frame.Method(self.channel, self.method)]
        if self.body is not None:
            frames.append(frame.Header(self.channel, len(self.body), spec.BasicProperties(**self.properties)))
            room = FRAME_MAX - FRAME_OVERHEAD
            frames += [frame.Body(self.channel, self.body[at : at + room]) for at in range(0, len(self.body), room)]
        return b"".join(each.marshal() for each in frames)

    def __str__(self):
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self.method).items() if is_shown(name))
        text = f"{self.method.NAME}({fields})"
        if self.body is None:
            return text
        return f"{text} {self.properties} {show_body(self.body)}"


def is_shown(field):
    return field not in RESERVED_FIELDS and not field.startswith("_")


def show_body(body):
    return repr(body) if len(body) < 40 else f"{body[:8]}... ({len(body)} bytes, CRC {zlib.crc32(body):x})"


class Wire:
    def __init__(self, port):
        self._socket = socket.create_connection((HOST, port), PATIENCE_SECONDS)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._input = self._socket.makefile("rb")

    def log_in(self):
        self.write(frame.ProtocolHeader().marshal())
        self._expect(spec.Connection.Start)
        self.send(Command(0, spec.Connection.StartOk({"capabilities": CAPABILITIES}, "PLAIN", "\0guest\0guest")))
        self._expect(spec.Connection.Tune)
        self.send(Command(0, spec.Connection.TuneOk(2047, FRAME_MAX, 0)), Command(0, spec.Connection.Open("/")))
        self._expect(spec.Connection.OpenOk)

    def send(self, *commands):
        self.write(b"".join(command.encode() for command in commands))

    def write(self, data):
        self._socket.sendall(data)

    def receive(self):
        channel, payload = self._read_frame(spec.FRAME_METHOD)
        index = int.from_bytes(payload[:4])
        method = spec.methods[index]().decode(payload, 4)
        if not spec.has_content(index):
            return Command(channel, method)
        size, properties = read_header(self._read_frame(spec.FRAME_HEADER)[1])
        body = b""
        while len(body) < size:
            body += self._read_frame(spec.FRAME_BODY)[1]
        return Command(channel, method, properties, body)

    def close(self):
        self._input.close()
        self._socket.close()

    def _expect(self, kind):
        command = self.receive()
        if not isinstance(command.method, kind):
            raise ConnectionError(f"expected {kind.NAME}, got {command}")

    def _read_frame(self, expected_kind):
        kind, channel, size = struct.unpack(">BHI", self._read(7))
        if kind != expected_kind or size > FRAME_MAX - FRAME_OVERHEAD:
            raise ConnectionError(f"expected a frame of type {expected_kind}, got type {kind} with {size} bytes")
        data = self._read(size + 1)
        if data[-1] != spec.FRAME_END:
            raise ConnectionError("a frame does not end where its size says")
        return channel, data[:-1]

    def _read(self, size):
        data = self._input.read(size)
        if len(data) < size:
            raise ConnectionError("the server hung up")
        return data
