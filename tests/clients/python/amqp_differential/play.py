"""Plays steps to one server, and waits after each until the server has come to rest."""

import time
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

from pika.spec import Basic, Channel, Confirm, Connection, Exchange, Queue

from .outcome import Aliases, Outcome
from .plan import ALL_EXCHANGES, ALL_QUEUES
from .wire import Command, Wire

UNPROMPTED = (Basic.Deliver, Basic.Return, Basic.Ack, Basic.Nack, Basic.Cancel)
OBSERVER, PROBE_CHANNEL = "observer", 9
LATENESS_SECONDS = 3
NOT_FOUND = 404


class Place(NamedTuple):
    connection: str
    channel: int

    def __str__(self):
        return f"{self.connection}{self.channel}"


class Step(NamedTuple):
    """Commands for one channel, written at once."""

    place: Place
    commands: list[Command]


class Confirms:
    def __init__(self):
        self.published, self.awaited = 0, []

    def expect(self):
        self.published += 1
        self.awaited.append(self.published)

    def split(self, command):
        """Gives one confirm for each message. One that confirms nothing is kept, and so shows as a difference."""
        last, multiple = command.method.delivery_tag, command.method.multiple
        tags = [tag for tag in self.awaited if tag == last or (multiple and tag < last)] or [last]
        self.awaited = [tag for tag in self.awaited if tag not in tags]
        return [command._replace(method=type(command.method)(tag)) for tag in tags]


class Player:
    def __init__(self, port):
        self._port, self._aliases = port, Aliases()
        self._wires, self._open, self._confirms = {}, set(), {}
        # An exclusive queue can be probed only from the connection that declared it.
        self._declarers = {}
        self._received = defaultdict(list)

    def __enter__(self):
        self._delete_everything()
        return self

    def __exit__(self, *_):
        # The server may be broken by now, and what broke it is the better report.
        with suppress(Exception):
            for connection in list(self._wires):
                self._call(Place(connection, 0), Connection.Close(200, "", 0, 0))
            self._delete_everything()
        for wire in self._wires.values():
            wire.close()

    def play(self, step, expected=None):
        """No method waits for a dead letter to arrive, so a server has some time to reach the `expected` outcome."""
        self._received.clear()
        self._send(step)
        deadline, previous = time.monotonic() + LATENESS_SECONDS, None
        while True:
            outcome = self._observe()
            is_at_rest = previous is not None and outcome.lanes == previous.lanes
            if is_at_rest and (expected is None or outcome.lanes == expected.lanes):
                return outcome
            if time.monotonic() > deadline:
                return outcome
            previous = outcome

    def _send(self, step):
        place, last = step.place, step.commands[-1].method
        self._wire(place).send(*(self._aliases.reveal(place, command) for command in step.commands))
        for command in step.commands:
            if place in self._confirms and isinstance(command.method, Basic.Publish):
                self._confirms[place].expect()
        if last.synchronous and not getattr(last, "nowait", False):
            while not self._is_reply(place, *self._take(place.connection)):
                pass
        else:
            self._flush(place)
        while place in self._confirms and self._confirms[place].awaited:
            self._take(place.connection)

    def _observe(self):
        """A round trip through each queue, and then through each channel, pushes along whatever is under way."""
        depths = {queue: depth for queue in list(self._declarers) if (depth := self._probe(queue))}
        for place in sorted(self._open):
            if place.channel != PROBE_CHANNEL:
                self._flush(place)
        return Outcome(self._received, depths, self._aliases)

    def _probe(self, queue):
        connection = self._declarers[queue] if self._declarers[queue] in self._wires else OBSERVER
        reply = self._call_aside(connection, Queue.Declare(queue=queue, passive=True))
        if isinstance(reply, Queue.DeclareOk):
            return f"{reply.message_count} ready, {reply.consumer_count} consumers"
        if reply.reply_code != NOT_FOUND:
            return reply.reply_text
        del self._declarers[queue]
        return None

    def _delete_everything(self):
        for queue in ALL_QUEUES:
            self._call_aside(OBSERVER, Queue.Delete(queue=queue))
        for exchange in ALL_EXCHANGES:
            self._call_aside(OBSERVER, Exchange.Delete(exchange=exchange))

    def _flush(self, place):
        if place in self._open:
            self._call(place, Channel.Flow(active=True))

    def _call_aside(self, connection, method):
        place = Place(connection, PROBE_CHANNEL)
        if place not in self._open:
            self._call(place, Channel.Open())
        return self._call(place, method)

    def _call(self, place, method):
        self._wire(place).send(Command(place.channel, method))
        while not self._is_reply(place, *(taken := self._take(place.connection))):
            pass
        return taken[1]

    def _wire(self, place):
        if place.connection not in self._wires:
            self._wires[place.connection] = Wire(self._port)
            self._wires[place.connection].log_in()
        return self._wires[place.connection]

    @staticmethod
    def _is_reply(asker, place, method):
        return isinstance(method, Connection.Close) or (place == asker and not isinstance(method, UNPROMPTED))

    def _take(self, connection):
        command = self._wires[connection].receive()
        place, method = Place(connection, command.channel), command.method
        if isinstance(method, Basic.Ack | Basic.Nack) and place in self._confirms:
            self._received[place] += self._confirms[place].split(command)
        elif place.channel != PROBE_CHANNEL and not isinstance(method, Channel.FlowOk):
            self._received[place].append(command)
        self._follow(place, method)
        return place, method

    def _follow(self, place, method):
        match method:
            case Channel.OpenOk():
                self._open.add(place)
                self._aliases.forget_tags(place)
            case Confirm.SelectOk():
                self._confirms.setdefault(place, Confirms())
            case Queue.DeclareOk() if place.channel != PROBE_CHANNEL:
                self._declarers[method.queue] = place.connection
            case Channel.Close() | Channel.CloseOk():
                if isinstance(method, Channel.Close):
                    self._wire(place).send(Command(place.channel, Channel.CloseOk()))
                self._forget([place])
            case Connection.Close() | Connection.CloseOk():
                if isinstance(method, Connection.Close):
                    self._wire(place).send(Command(0, Connection.CloseOk()))
                self._wires.pop(place.connection).close()
                self._forget([each for each in self._open if each.connection == place.connection])

    def _forget(self, places):
        for place in places:
            self._open.discard(place)
            self._confirms.pop(place, None)
