"""The queues of one seed.

Each work queue has a dead-letter queue that nothing else feeds, since two sources for one queue would race.
"""

from pika.spec import Exchange, Queue

WORK_QUEUES = ["diff.q0", "diff.q1", "diff.q2"]
DEAD_QUEUES = [f"{queue}.dead" for queue in WORK_QUEUES]
EXCHANGES = ["diff.x0", "diff.x1", "diff.x2"]
ALL_QUEUES = WORK_QUEUES + DEAD_QUEUES
ALL_EXCHANGES = EXCHANGES + [f"{queue}.dlx" for queue in WORK_QUEUES]
KEYS = ["a", "a", "b", "a.b", "a.b.c", "b.b", "a..c", ""]
LIMITS = ("x-max-length", "x-max-length-bytes")


class Plan:
    """`queues` has the fields of each queue's declare, and `setup` the methods that dead letters need.

    The queues in `retrying` send their dead letters to each other, in pairs.
    """

    def __init__(self, dice):
        self._dice = dice
        self.uses_bcc = dice.chance(0.5)
        self.queues, self.setup, self.retrying = {}, [], []
        for queue in WORK_QUEUES[: dice.randint(1, len(WORK_QUEUES))]:
            arguments = self._rules()
            self.queues[queue] = {
                "durable": dice.chance(0.5),
                "exclusive": dice.chance(0.12),
                "auto_delete": dice.chance(0.15),
                "arguments": arguments,
            }
            if dice.chance(0.6):
                self._add_dead_letters(queue, arguments)

    def arguments(self, queue):
        return self.queues.get(queue, {}).get("arguments", {})

    def drops_messages(self, queue):
        return any(name in self.arguments(queue) for name in (*LIMITS, "x-message-ttl"))

    def refuses_messages(self):
        return any(self.arguments(queue).get("x-overflow", "drop-head") != "drop-head" for queue in self.queues)

    def _rules(self):
        dice, rules = self._dice, {}
        if dice.chance(0.3):
            rules["x-max-priority"] = dice.choice([1, 3, 10])
        if dice.chance(0.3):
            rules["x-max-length"] = dice.choice([0, 1, 2, 2, 4])
        if dice.chance(0.15):
            rules["x-max-length-bytes"] = dice.choice([0, 10, 25, 60])
        if any(limit in rules for limit in LIMITS):
            # corecast's drop-head takes a priority queue's oldest message, and RabbitMQ's the most urgent.
            drop_head = [] if "x-max-priority" in rules else [None, "drop-head"]
            if overflow := dice.choice(["reject-publish", "reject-publish-dlx", *drop_head]):
                rules["x-overflow"] = overflow
        if dice.chance(0.15):
            rules["x-message-ttl"] = dice.choice([0, 0, 600_000])
        if dice.chance(0.15):
            rules["x-single-active-consumer"] = True
        return rules

    def _add_dead_letters(self, queue, arguments):
        dice, dead, exchange = self._dice, f"{queue}.dead", f"{queue}.dlx"
        # A dead-letter queue has no limit: when it is full, corecast waits and RabbitMQ drops.
        way_back = {}
        if not self.drops_messages(queue) and "x-max-priority" not in arguments and dice.chance(0.7):
            self.retrying += [queue, dead]
            way_back = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": queue}
            way_back |= dice.choice([{}, {"x-message-ttl": 0}, {"x-message-ttl": 0}])
        self.queues[dead] = {"durable": dice.chance(0.5), "arguments": way_back}
        if dice.chance(0.5):
            arguments |= {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": dead}
            return
        arguments["x-dead-letter-exchange"] = exchange
        self.setup.append(Exchange.Declare(exchange=exchange, type="direct"))
        self.setup += [Queue.Bind(queue=dead, exchange=exchange, routing_key=key) for key in (queue, "a", "b")]
