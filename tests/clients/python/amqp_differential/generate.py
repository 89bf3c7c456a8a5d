"""Seeded sequences of AMQP methods, whose outcome is not a race.

Each action yields steps. The caller plays a step, and has `model` follow it, before it asks for the next.
"""

import random

from pika.spec import Basic, Channel, Confirm, Connection, Exchange, Queue, Tx

from . import faults
from .model import Model
from .plan import DEAD_QUEUES, EXCHANGES, KEYS, Plan
from .play import Place, Step
from .wire import FRAME_MAX, FRAME_OVERHEAD, Command

# Only this channel takes from dead-letter queues. One that took from both kinds would race with itself as it closed.
DEAD_LETTER_READER = Place("B", 2)
PLACES = [Place("A", 1), Place("A", 2), Place("B", 1), DEAD_LETTER_READER]
ACTIONS = 70
TYPES = ["direct", "fanout", "topic", "headers"]
PATTERNS = ["#", "*", "a.*", "a.#", "#.b", "*.*.c", "a.#.c", "#.#"]
HEADERS = [{}, {"k": "v"}, {"k": "w"}, {"n": 1}, {"k": "v", "n": 1}, {"k": "v", "x-n": 1}]
MATCHES = [{}, *({"x-match": kind} for kind in ["all", "any", "all-with-x", "any-with-x"])]
PROPERTIES = {
    "content_type": "text/plain",
    "content_encoding": "identity",
    "correlation_id": "é",
    "reply_to": "somewhere",
    "expiration": "600000",
    "message_id": "",
    "timestamp": 1_700_000_000,
    "type": "note",
    "user_id": "guest",
    "app_id": "app",
}


class Dice(random.Random):
    def chance(self, probability):
        return self.random() < probability


def step(place, method):
    return Step(place, [Command(place.channel, method)])


class Generator:
    def __init__(self, seed):
        self.dice, self.model = Dice(seed), Model()
        self.plan = Plan(self.dice)
        self.published = self.consumed = 0
        self.bindings = []

    def steps(self):
        yield from self.set_up(PLACES[0])
        weights = {
            self.publish: 30,
            self.settle: 22,
            self.get: 8,
            self.consume: 12,
            self.bind: 6,
            self.declare_queue: 5,
            self.declare_exchange: 3,
            self.cancel: 3,
            self.qos: 2,
            self.recover: 1,
            self.unbind: 2,
            self.remove: 3,
            self.select: 1,
            self.fault: 4,
            self.close_channel: 2,
            self.close_connection: 0.7,
        }
        done = 0
        while done < ACTIONS:
            action = self.dice.choices(list(weights), list(weights.values()))[0]
            holders = [place for place, state in self.model.channels.items() if state.unacked]
            place = self.dice.choice(holders if holders and action in (self.settle, self.recover) else PLACES)
            yield from self.open(place)
            has_acted = False
            for each in action(place):
                has_acted = True
                yield each
            done += has_acted
        yield from self.drain()

    def set_up(self, place):
        methods = [Queue.Declare(queue=queue, **fields) for queue, fields in self.plan.queues.items()]
        for method in methods + self.plan.setup:
            yield from self.open(place)
            yield step(place, method)
        for action in [self.declare_exchange] * 2 + [self.bind] * 4:
            yield from self.open(place)
            yield from action(place)

    def drain(self):
        """Shows what is left in the queues, and in what order."""
        for place in list(self.model.channels):
            yield step(place, Channel.Close(200, "", 0, 0))
        for queue in self.model.queues:
            place = Place(self.model.owners.get(queue, "A"), 1)
            if place not in self.model.channels:
                yield step(place, Channel.Open())
            yield step(place, Basic.Consume(queue=queue, consumer_tag=queue, no_ack=True))

    def open(self, place):
        if place not in self.model.channels:
            yield step(place, Channel.Open())
            if self.dice.chance(0.5):
                yield from self.select(place)
            if self.dice.chance(0.5):
                yield from self.qos(place)

    def close_channel(self, place):
        yield step(place, Channel.Close(200, "", 0, 0))

    def close_connection(self, place):
        # Channels that closed together would race for each other's requeued messages.
        for other in list(self.model.channels):
            if other.connection == place.connection and other != place:
                yield from self.close_channel(other)
        endings = [step(Place(place.connection, 0), Connection.Close(200, "", 0, 0))]
        endings.append(step(place, self.dice.choice(faults.CONNECTION_FAULTS)))
        for tag, consumer in self.model.channels[place].consumers.items():
            endings.append(step(place, Basic.Consume(queue=consumer.queue, consumer_tag=tag)))
        # A requeue may make dead letters, which would race with the deletion of an exclusive queue.
        if self.model.channels[place].unacked and place.connection in self.model.owners.values():
            yield from self.close_channel(place)
            del endings[1:]
        yield self.dice.choice(endings)

    def select(self, place):
        yield step(place, Tx.Select() if self.dice.chance(0.25) else Confirm.Select())

    def qos(self, place):
        state = self.model.channels[place]
        # Only corecast applies it to running consumers.
        if not state.consumers and not state.unacked:
            is_global = self.dice.chance(0.25) if state.qos_is_global is None else state.qos_is_global
            yield step(place, Basic.Qos(prefetch_count=self.dice.choice([0, 1, 1, 2, 3]), global_qos=is_global))

    def fault(self, place):
        if self.dice.chance(0.25):
            arguments = self.dice.choice(faults.BAD_QUEUE_ARGUMENTS)
            yield step(place, Queue.Declare(queue=faults.MISSING, durable=True, arguments=arguments))
        else:
            yield step(place, self.dice.choice(faults.CHANNEL_FAULTS))

    def declare_exchange(self, place):
        dice, name = self.dice, self.dice.choice(EXCHANGES)
        if name in self.model.exchanges and dice.chance(0.5):
            yield step(place, dice.choice([self.model.exchanges[name], Exchange.Declare(exchange=name, passive=True)]))
            return
        flags = {"durable": dice.chance(0.5), "auto_delete": dice.chance(0.2), "internal": dice.chance(0.1)}
        arguments = {"alternate-exchange": dice.choice([*EXCHANGES, "amq.fanout"])} if dice.chance(0.3) else {}
        yield step(place, Exchange.Declare(exchange=name, type=dice.choice(TYPES), arguments=arguments, **flags))

    def declare_queue(self, place):
        dice = self.dice
        missing = [queue for queue in self.plan.queues if queue not in self.model.queues]
        queue = dice.choice(missing or list(self.plan.queues))
        fields = dict(self.plan.queues[queue])
        if missing:
            # RabbitMQ would take an old delivery for one of the new queue's.
            if not self.model.has_unacked(queue):
                yield step(place, Queue.Declare(queue=queue, **fields))
            return
        match dice.choice(["same", "passive", "flag", "argument", "server-named"]):
            case "passive":
                fields = {"passive": True}
            case "flag":
                flag = dice.choice(["durable", "exclusive", "auto_delete"])
                fields[flag] = not fields.get(flag)
            case "argument":
                fields["arguments"] = fields["arguments"] | dice.choice(faults.OTHER_QUEUE_ARGUMENTS)
            case "server-named":
                queue, fields = "", {"exclusive": True, "auto_delete": dice.chance(0.5)}
        yield step(place, Queue.Declare(queue=queue, **fields))

    def bind(self, place):
        dice = self.dice
        source, kind = self.exchange()
        fields = {"routing_key": dice.choice(PATTERNS if kind == "topic" and dice.chance(0.8) else KEYS)}
        if kind == "headers":
            fields["arguments"] = dice.choice(HEADERS) | dice.choice(MATCHES)
        if dice.chance(0.25):
            fields |= {"source": source, "destination": dice.choice(self.exchanges() or EXCHANGES)}
            self.bindings.append(Exchange.Unbind(**fields))
            yield step(place, Exchange.Bind(**fields))
        elif queue := self.queue(place, is_dead=False):
            fields["exchange"] = source if dice.chance(0.97) else ""
            self.bindings.append(Queue.Unbind(queue=queue, **fields))
            yield step(place, Queue.Bind(queue=self.spelling(place, queue), nowait=dice.chance(0.1), **fields))

    def unbind(self, place):
        if self.bindings:
            yield step(place, self.dice.choice(self.bindings))

    def remove(self, place):
        dice = self.dice
        if dice.chance(0.25):
            yield step(place, Exchange.Delete(exchange=dice.choice(EXCHANGES), if_unused=dice.chance(0.5)))
        elif queue := self.queue(place, is_dead=dice.chance(0.15)):
            queue = self.spelling(place, queue)
            delete = Queue.Delete(queue=queue, if_unused=dice.chance(0.4), if_empty=dice.chance(0.4))
            yield step(place, dice.choice([delete, Queue.Purge(queue=queue)]))

    def publish(self, place):
        dice, state = self.dice, self.model.channels[place]
        # A refusal fails the commit and closes the channel, which would race with what the channel is taking.
        if state.is_transactional and (state.consumers or state.unacked) and self.plan.refuses_messages():
            return
        method, properties = Basic.Publish(mandatory=dice.chance(0.4)), self.properties()
        if dice.chance(0.55):
            method.routing_key = self.queue(place, is_dead=False) or faults.MISSING
            copies = [queue for queue in self.plan.queues if queue not in DEAD_QUEUES]
        else:
            method.exchange, method.routing_key, copies = self.exchange()[0], dice.choice(KEYS), KEYS
        for header in ["CC", "BCC"] if self.plan.uses_bcc else ["CC"]:
            if dice.chance(0.15):
                properties.setdefault("headers", {})[header] = dice.choices(copies, k=dice.randint(0, 2))
        if dice.chance(0.03):
            properties |= dice.choice(faults.BAD_PROPERTIES)
        # A burst has one route and one priority, so that its messages cannot overtake each other.
        count = dice.choice([1, 1, 1, 2, 4])
        yield Step(place, [Command(place.channel, method, properties, self.body()) for _ in range(count)])
        yield from self.end_transaction(place)

    def properties(self):
        dice = self.dice
        properties = {name: value for name, value in PROPERTIES.items() if dice.chance(0.08)}
        if dice.chance(0.5):
            properties["headers"] = dict(dice.choice(HEADERS))
        if dice.chance(0.5):
            properties["delivery_mode"] = dice.choice([1, 2])
        if dice.chance(0.5):
            properties["priority"] = dice.choice([0, 1, 2, 3, 200])
        return properties

    def body(self):
        self.published += 1
        if self.dice.chance(0.04):
            size = self.dice.choice([0, FRAME_MAX - FRAME_OVERHEAD, FRAME_MAX - FRAME_OVERHEAD + 1, 3 * FRAME_MAX])
            return self.dice.randbytes(size)
        return b"m%d" % self.published + b"." * self.dice.choice([0, 0, 3, 12])

    def end_transaction(self, place, undo=None):
        state = self.model.channels.get(place)
        if state and state.is_transactional:
            is_kept = self.dice.chance(0.75)
            if not is_kept:
                state.unacked = dict(sorted((state.unacked | (undo or {})).items()))
            yield step(place, Tx.Commit() if is_kept else Tx.Rollback())

    def get(self, place):
        if queue := self.queue(place, is_dead=place == DEAD_LETTER_READER):
            yield step(place, Basic.Get(queue=self.spelling(place, queue), no_ack=self.dice.chance(0.25)))

    def consume(self, place):
        dice, state = self.dice, self.model.channels[place]
        queue = self.queue(place, is_dead=place == DEAD_LETTER_READER)
        # Consumers that share a channel's credit, or a channel and a queue, would race.
        if not queue or any(state.qos_is_global or each.queue == queue for each in state.consumers.values()):
            return
        # The protocol does not say which of two equal consumers is next.
        taken = {each.priority for each in self.model.consumers(queue)}
        priority = dice.choice([each for each in [0, 0, 0, -1, 1, 5, 9] if each not in taken])
        if "x-single-active-consumer" in self.plan.arguments(queue):
            priority = 0
        self.consumed += 1
        method = Basic.Consume(
            queue=self.spelling(place, queue),
            consumer_tag=f"c{self.consumed}" if dice.chance(0.8) else "",
            no_ack=dice.chance(0.2) and not state.qos_is_global,
            exclusive=dice.chance(0.1),
            arguments={"x-priority": priority} if priority else {},
        )
        yield step(place, method)

    def cancel(self, place):
        if tags := list(self.model.channels[place].consumers):
            yield step(place, Basic.Cancel(consumer_tag=self.dice.choice(tags)))

    def settle(self, place):
        dice, state = self.dice, self.model.channels[place]
        if not state.unacked:
            return
        tag, kind = dice.choice(list(state.unacked)), dice.choice(["ack", "ack", "requeue", "discard", "discard"])
        if state.unacked[tag].queue in self.plan.retrying and dice.chance(0.5):
            # The newest, which takes one message round the loop several times.
            tag, kind = (
                max(each for each in state.unacked if state.unacked[each].queue in self.plan.retrying),
                "discard",
            )
        is_shuffled = state.unacked[tag].is_shuffled
        last = 0 if is_shuffled or dice.chance(0.2) else tag
        covered = {each: unacked for each, unacked in state.unacked.items() if each <= last or last == 0}
        multiple = dice.chance(0.35) and (kind == "ack" or self.has_one_order(covered, kind))
        tag, covered = (last, covered) if multiple else (tag, {tag: state.unacked[tag]})
        if kind == "ack":
            method = Basic.Ack(tag, multiple)
        elif multiple or dice.chance(0.5):
            method = Basic.Nack(tag, multiple, requeue=kind == "requeue")
        else:
            method = Basic.Reject(tag, requeue=kind == "requeue")
        state.unacked = {each: unacked for each, unacked in state.unacked.items() if each not in covered}
        yield step(place, method)
        yield from self.end_transaction(place, undo=covered)
        if tag and not is_shuffled and tag not in state.unacked and dice.chance(0.04):
            yield step(place, method)

    def recover(self, place):
        state = self.model.channels[place]
        if self.has_one_order(state.unacked, "requeue"):
            state.unacked = {}
            yield step(place, Basic.Recover(requeue=True))

    def has_one_order(self, unacked, kind):
        """RabbitMQ settles each consumer's messages, and each get's, as a batch of its own, in an order of its own."""
        for queue in {each.queue for each in unacked.values()}:
            batches = {each.consumer or tag for tag, each in unacked.items() if each.queue == queue}
            if kind == "requeue":
                shows_order = self.model.consumers(queue) or self.plan.drops_messages(queue)
            else:
                shows_order = "x-dead-letter-exchange" in self.plan.arguments(queue)
            # corecast dead-letters a batch in the order of publishing, which priorities make another than the tags'.
            is_reordered = kind == "discard" and "x-max-priority" in self.plan.arguments(queue)
            if shows_order and (len(batches) > 1 or is_reordered):
                return False
        return True

    def exchanges(self):
        return [name for name in EXCHANGES if name in self.model.exchanges]

    def exchange(self):
        """Gives a name and its type."""
        if self.dice.chance(0.03):
            return self.dice.choice(EXCHANGES), "direct"
        if self.exchanges() and self.dice.chance(0.75):
            name = self.dice.choice(self.exchanges())
            return name, self.model.exchanges[name].type
        kind = self.dice.choice(TYPES)
        return f"amq.{kind}", kind

    def queue(self, place, is_dead):
        """Gives one that exists, and seldom one that another connection has locked."""
        queues = [queue for queue in self.model.queues if (queue in DEAD_QUEUES) == is_dead]
        if self.dice.chance(0.85):
            queues = [queue for queue in queues if self.model.owners.get(queue, place.connection) == place.connection]
        return self.dice.choice(queues) if queues else None

    def spelling(self, place, queue):
        return "" if self.model.channels[place].last_queue == queue and self.dice.chance(0.5) else queue
