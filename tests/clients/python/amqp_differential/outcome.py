"""What both servers must agree on after a step: all that they sent, less what the protocol leaves open."""

import copy
import re
from collections import defaultdict

from pika.spec import Basic

GENERATED_NAME = re.compile(r"amq\.(gen|ctag)-[\w.-]+")
DEATH_TIME = re.compile(r"'time': T:\d+")
DEATH_KEYS = re.compile(r"(?<='routing-keys': A:\[)[^]]*")


class Aliases:
    """Stands between the names and delivery tags in steps, and those that one server has chosen."""

    def __init__(self):
        self._names, self._real_tags = {}, defaultdict(dict)

    def hide(self, text):
        return GENERATED_NAME.sub(lambda name: self._names.setdefault(name[0], self._next_name(name[1])), text)

    def reveal(self, place, command):
        method = copy.copy(command.method)
        real_names = {alias: name for name, alias in self._names.items()}
        for field, value in vars(method).items():
            if isinstance(value, str):
                setattr(method, field, real_names.get(value, value))
        if hasattr(method, "delivery_tag"):
            method.delivery_tag = self._real_tags[place].get(method.delivery_tag, method.delivery_tag)
        return command._replace(method=method)

    def forget_tags(self, place):
        self._real_tags.pop(place, None)

    def apply(self, place, commands):
        """Gives copies with aliases for names, and with tags as if the consumers had been served one after another."""
        commands = [command._replace(method=copy.copy(command.method)) for command in commands]
        for method in (command.method for command in commands):
            vars(method).update({field: self.hide(text) for field, text in vars(method).items() if type(text) is str})
        deliveries = [command.method for command in commands if isinstance(command.method, Basic.Deliver)]
        tags = [delivery.delivery_tag for delivery in deliveries]
        for tag, delivery in zip(tags, sorted(deliveries, key=lambda each: each.consumer_tag), strict=True):
            self._real_tags[place][tag], delivery.delivery_tag = delivery.delivery_tag, tag
        return commands

    def _next_name(self, kind):
        return f"amq.{kind}#{len(self._names) + 1}"


class Outcome:
    """`received` has commands by place, with confirms one to a message. `depths` has each queue's counts."""

    def __init__(self, received, depths, aliases):
        self.received = {place: aliases.apply(place, commands) for place, commands in sorted(received.items())}
        self.depths = {aliases.hide(queue): depth for queue, depth in depths.items()}
        # Order counts within a lane, and not between lanes.
        lanes = defaultdict(list, {f"queue {queue}": [depth] for queue, depth in self.depths.items()})
        for place, commands in self.received.items():
            for command in commands:
                text = DEATH_TIME.sub("'time': T:*", aliases.hide(str(command)))
                # RabbitMQ's order of these depends on why the message died.
                text = DEATH_KEYS.sub(lambda keys: ", ".join(sorted(keys[0].split(", "))), text)
                # RabbitMQ has both wordings, and picks one by the word that was sent as the type.
                text = text.replace("invalid exchange type", "unknown exchange type")
                lanes[f"{place} {lane(command.method)}"].append(text)
        self.lanes = dict(lanes)


def lane(method):
    if isinstance(method, Basic.Ack | Basic.Nack):
        return f"confirm {method.delivery_tag}"
    if isinstance(method, Basic.Return):
        return "returns"
    return f"consumer {method.consumer_tag}" if hasattr(method, "consumer_tag") else "replies"
