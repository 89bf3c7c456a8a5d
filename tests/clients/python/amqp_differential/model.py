"""What a client knows from the server's answers. It keeps most steps valid, and keeps races out."""

from dataclasses import dataclass, field
from typing import NamedTuple

from pika.spec import Basic, Channel, Confirm, Connection, Exchange, Queue, Tx


class Consumer(NamedTuple):
    queue: str
    no_ack: bool
    priority: int


class Unacked(NamedTuple):
    queue: str
    consumer: str | None
    # Several consumers were served in one step, so which tags are below this one is a matter of chance.
    is_shuffled: bool = False


@dataclass
class ChannelState:
    consumers: dict[str, Consumer] = field(default_factory=dict)
    unacked: dict[int, Unacked] = field(default_factory=dict)
    last_queue: str | None = None
    is_transactional: bool = False
    is_confirming: bool = False
    qos_is_global: bool | None = None


class Model:
    def __init__(self):
        self.channels, self.exchanges, self.owners = {}, {}, {}
        self.queues = []

    def consumers(self, queue):
        return [each for state in self.channels.values() for each in state.consumers.values() if each.queue == queue]

    def has_unacked(self, queue):
        return any(each.queue == queue for state in self.channels.values() for each in state.unacked.values())

    def follow(self, step, outcome):
        request = step.commands[-1].method
        self.queues = sorted(outcome.depths)
        self.owners = {queue: owner for queue, owner in self.owners.items() if queue in self.queues}
        for place, commands in outcome.received.items():
            methods = [command.method for command in commands]
            served = {method.consumer_tag for method in methods if isinstance(method, Basic.Deliver)}
            for method in methods:
                self._follow_one(place, request, method, len(served) > 1)

    def _follow_one(self, place, request, method, is_shuffled):
        state = self.channels.get(place)
        match method:
            case Channel.OpenOk():
                self.channels[place] = ChannelState()
            case Channel.Close() | Channel.CloseOk():
                del self.channels[place]
                for exchange in list(self.exchanges):
                    if f"no exchange '{exchange}'" in getattr(method, "reply_text", ""):
                        del self.exchanges[exchange]
            case Connection.Close() | Connection.CloseOk():
                self.channels = {at: each for at, each in self.channels.items() if at.connection != place.connection}
            case Exchange.DeclareOk() if not request.passive and not request.exchange.startswith("amq."):
                self.exchanges[request.exchange] = request
            case Exchange.DeleteOk():
                self.exchanges.pop(request.exchange, None)
            case Queue.DeclareOk():
                state.last_queue = method.queue
                if request.exclusive and not request.passive:
                    self.owners[method.queue] = place.connection
            case Tx.SelectOk():
                state.is_transactional = True
            case Confirm.SelectOk():
                state.is_confirming = True
            case Basic.QosOk():
                state.qos_is_global = request.global_qos
            case Basic.ConsumeOk():
                priority = (request.arguments or {}).get("x-priority", 0)
                queue = request.queue or state.last_queue
                state.consumers[method.consumer_tag] = Consumer(queue, request.no_ack, priority)
            case Basic.Cancel() | Basic.CancelOk():
                state.consumers.pop(method.consumer_tag, None)
            case Basic.GetOk() if not request.no_ack:
                state.unacked[method.delivery_tag] = Unacked(request.queue or state.last_queue, None)
            case Basic.Deliver() if not (consumer := state.consumers[method.consumer_tag]).no_ack:
                state.unacked[method.delivery_tag] = Unacked(consumer.queue, method.consumer_tag, is_shuffled)
